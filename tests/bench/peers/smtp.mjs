// An SMTP server that accepts and discards every message: node smtp.mjs PORT
import { createServer } from "node:net";
import { createInterface } from "node:readline";

createServer({ noDelay: true }, (socket) => {
  let isInMessage = false;
  socket.write("220 ready\r\n");
  const lines = createInterface({ input: socket, crlfDelay: Infinity });
  lines.on("error", () => socket.destroy());
  lines.on("line", (line) => {
    if (isInMessage && line !== ".") return;
    isInMessage = line === "DATA";
    socket.write(isInMessage ? "354 start mail input\r\n" : "250 ok\r\n");
  });
}).listen(Number(process.argv[2]), "127.0.0.1");
