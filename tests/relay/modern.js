// A host that speaks HTTP/2 and HTTP/1 with TLS, on port 8443. Its arguments are the certificate and the address.
const http2 = require("node:http2"), pem = require("node:fs").readFileSync(process.argv[2]);
const options = { key: pem, cert: pem, allowHTTP1: true, settings: { maxConcurrentStreams: 5 } };
const server = http2.createSecureServer(options, (request, response) => {
  const [, route, size] = request.url.split("/"), token = request.headers.authorization ?? "none";
  if (route === "zeros") return response.end(Buffer.alloc(Number(size)));
  if (route === "back") return request.pipe(response);
  if (route === "reset") return request.stream.close(http2.constants.NGHTTP2_ENHANCE_YOUR_CALM);
  if (route === "early") return response.writeHead(413).end("too large");
  if (route === "leave") {
    response.write("before ");
    request.stream.session.close();
    return setTimeout(() => response.end("and after"), 100);
  }
  console.log(JSON.stringify([request.httpVersion, request.method, request.url, token, request.headers.te ?? null]));
  response.setHeader("echo", token);
  response.addTrailers({ "grpc-status": "0", again: token });
  response.write(token.slice(0, 12), () => setTimeout(() => response.end(token.slice(12)), 20));
});
server.listen(8443, process.argv[3], () => console.log("ready"));
