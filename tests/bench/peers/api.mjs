// An API with latency: node api.mjs PORT
// /rows takes 50 ms, /mixed takes 2 s for one request in 100, and GET /log returns the arrival times.
// GET /pages/TOTAL?from=OFFSET returns up to 100 of TOTAL rows, without latency.
import { createServer } from "node:http";

const port = Number(process.argv[2]);
const accepted = [];

function createPage(url) {
  const [total, from] = url.match(/\d+/g).map(Number);
  const length = Math.min(100, total - from);
  return Array.from({ length }, (_, index) => ({ id: from + index, email: `user${from + index}@example.com` }));
}

createServer((request, response) => {
  const now = performance.timeOrigin + performance.now();
  request.resume();
  if (request.url === "/log") {
    response.end(JSON.stringify(accepted));
  } else if (request.url.startsWith("/pages/")) {
    response.end(JSON.stringify(createPage(request.url)));
  } else {
    const isSlow = accepted.push(now) % 100 === 0 && request.url === "/mixed";
    setTimeout(() => response.end('{"ok":true}'), isSlow ? 2000 : 50);
  }
}).listen({ port, host: "127.0.0.1", backlog: 4096 });
