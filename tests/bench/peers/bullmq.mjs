// The job on BullMQ: node bullmq.mjs URL ROWS.csv CONCURRENCY REDIS_PORT
import { createReadStream, createWriteStream, writeFileSync } from "node:fs";
import { Queue, Worker } from "bullmq";
import { parse } from "csv-parse";
import { Pool } from "undici";

const [url, input, concurrency, port] = process.argv.slice(2);
const connection = { host: "127.0.0.1", port: Number(port) };
// Paceline uses HTTP/1.1, whereas undici would negotiate HTTP/2 over TLS by default.
const pool = new Pool(url, { connections: Number(concurrency), allowH2: false });
const queue = new Queue("rows", { connection, defaultJobOptions: { removeOnComplete: true } });
const results = createWriteStream("results.jsonl");
const headers = { "content-type": "application/json" };

let rowCount = 0;
let batch = [];
for await (const data of createReadStream(input).pipe(parse({ columns: true }))) {
  batch.push({ name: String(++rowCount), data });
  if (batch.length === 1000) {
    await queue.addBulk(batch);
    batch = [];
  }
}
await queue.addBulk(batch);

async function sendRow(job) {
  const response = await pool.request({ path: "/rows", method: "POST", headers, body: JSON.stringify(job.data) });
  return { status: response.statusCode, body: await response.body.json() };
}

const worker = new Worker("rows", sendRow, { connection, concurrency: Number(concurrency) });
const { promise: allCompleted, resolve, reject } = Promise.withResolvers();
let remainingCount = rowCount;
worker.on("failed", (_, error) => reject(error));
worker.on("completed", (job, response) => {
  results.write(`${JSON.stringify({ row: job.name, input: job.data, ...response })}\n`);
  if (--remainingCount === 0) resolve();
});
await allCompleted;
await Promise.all([worker.close(), queue.close(), pool.close()]);
results.end();
writeFileSync("summary.json", JSON.stringify({ rows: rowCount }));
