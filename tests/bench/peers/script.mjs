// The job as a streaming script with bounded concurrency and no durability:
// node script.mjs URL ROWS.csv CONCURRENCY [h2]
import { createReadStream, createWriteStream, writeFileSync } from "node:fs";
import { parse } from "csv-parse";
import { Pool } from "undici";

const [url, input, concurrency, protocol] = process.argv.slice(2);
const pool = new Pool(url, { connections: Number(concurrency), allowH2: protocol === "h2" });
const rows = createReadStream(input).pipe(parse({ columns: true }))[Symbol.asyncIterator]();
const [results, failures] = ["results.jsonl", "failed.jsonl"].map((name) => createWriteStream(name));
const headers = { "content-type": "application/json" };
const summary = { rows: 0, failed: 0 };

async function sendRows() {
  for (let next = await rows.next(); !next.done; next = await rows.next()) {
    const row = ++summary.rows;
    const response = await pool.request({ path: "/rows", method: "POST", headers, body: JSON.stringify(next.value) });
    const line = `${JSON.stringify({ row, input: next.value, status: response.statusCode, body: await response.body.json() })}\n`;
    results.write(line);
    if (response.statusCode >= 300) {
      summary.failed++;
      failures.write(line);
    }
  }
}

await Promise.all(Array.from({ length: Number(concurrency) }, sendRows));
await pool.close();
results.end();
failures.end();
writeFileSync("summary.json", JSON.stringify(summary));
