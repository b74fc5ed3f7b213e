// An API that behaves as real ones do: node realistic_api.mjs PORT SETTINGS_JSON. See ApiSettings in pacing.py.
// GET /log returns what it recorded, and GET /search?id=ID says whether that row has had its effect.
import { createServer } from "node:http";
import { json } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";

const port = Number(process.argv[2]);
const settings = JSON.parse(process.argv[3]);
const [accepted, throttled, effects] = [[], [], []];
const workerFreeTimes = Array(settings.worker_count).fill(0);
const completion = JSON.stringify({
  choices: [{ index: 0, finish_reason: "stop", message: { role: "assistant", content: "ok" } }],
  usage: { prompt_tokens: 10, completion_tokens: 1, total_tokens: 11 },
});
let isDown = false;

function sampleLatency(now) {
  const [min, max] = settings.latency_ms;
  const factor = Math.random() < settings.tail_probability ? 1 + 7 * Math.random() : 1;
  const latency = factor * (min + (max - min) * Math.random());
  if (workerFreeTimes.length === 0) return latency;
  const index = workerFreeTimes.indexOf(Math.min(...workerFreeTimes));
  workerFreeTimes[index] = Math.max(now, workerFreeTimes[index]) + latency;
  return workerFreeTimes[index] - now;
}

async function simulateOutage() {
  isDown = true;
  if (settings.outage === "refused") {
    server.close();
    server.closeAllConnections();
  }
  await sleep(120_000);
  isDown = false;
  if (settings.outage === "refused") listen();
}

async function handleRequest(request, response) {
  const now = performance.timeOrigin + performance.now();
  const send = (status, body, headers = {}) =>
    response.writeHead(status, { "content-type": "application/json", ...headers }).end(body);
  if (request.url === "/log") return send(200, JSON.stringify({ accepted, throttled, effects }));
  if (request.url.startsWith("/search?id=")) return send(200, `{"found":${effects.includes(request.url.slice(11))}}`);
  if (isDown) return settings.outage === "silent" ? request.resume() : send(Number(settings.outage) || 503, "{}");
  const isSpurious = Math.random() < settings.throttle_probability;
  if (isSpurious || now - (accepted.at(-settings.limit) ?? 0) < settings.window_ms) {
    throttled.push(now);
    return send(429, '{"error":{"message":"rate limit exceeded"}}', { "retry-after": settings.retry_after });
  }
  if (accepted.push(now) === 200 && settings.outage) setImmediate(simulateOutage);
  const { id } = await json(request);
  const hasError = Math.random() < settings.error_probability;
  if (!hasError || Math.random() < 0.5) effects.push(id);
  await sleep(sampleLatency(now));
  return send(hasError ? 500 : 200, request.url.endsWith("/completions") ? completion : "{}");
}

const server = createServer({ keepAliveTimeout: 300_000 }, (request, response) => {
  handleRequest(request, response).catch(() => response.destroy());
});
const listen = () => server.listen({ port, host: "127.0.0.1", backlog: 4096 });
listen();
