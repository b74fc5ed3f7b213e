// An API without latency: node echo.mjs PORT
// /echo returns the request body. /random/LENGTH returns a JSON string of LENGTH random characters, so that responses
// do not compress against each other. GET /count returns the request count in the format of nginx's stub_status.
import { randomBytes } from "node:crypto";
import { createServer } from "node:http";
import { buffer } from "node:stream/consumers";

let requestCount = 0;

createServer(async (request, response) => {
  requestCount++;
  const body = await buffer(request);
  response.setHeader("content-type", "application/json");
  if (request.url === "/count") {
    response.end(`\n\n0 0 ${requestCount}`);
  } else if (request.url.startsWith("/random/")) {
    const length = Number(request.url.split("/")[2]);
    response.end(JSON.stringify(randomBytes(length).toString("base64").slice(0, length)));
  } else {
    response.end(body);
  }
}).listen({ port: Number(process.argv[2]), host: "127.0.0.1", backlog: 4096 });
