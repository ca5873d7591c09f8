# Three replicas of a sentence-embedding model, on agents whose Python has onnxruntime-gpu (or onnxruntime), huggingface_hub
# and tokenizers 1.0 or later. In the cluster: curl 'http://embeddings/similarity?a=a+dog&b=a+puppy'
# yaml-language-server: $schema=../../crds/gpujob.schema
apiVersion: gpujob.dev/v1
kind: GpuService
metadata: {name: embeddings}
spec:
  replicas: 3
  template:
    resources: {gpu: 1, cpu: 1, memory: 1Gi}
    ports: [http]
    readiness: {http: {port: http, path: /health}, periodSeconds: 2, timeoutSeconds: 5}
    liveness: {http: {port: http, path: /health}, periodSeconds: 5, timeoutSeconds: 5}
    env: [{name: MODEL, value: Xenova/all-MiniLM-L6-v2}]
    script: |
      #!/usr/bin/env python3
      import json, os
      from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
      from urllib.parse import parse_qs, urlsplit

      import numpy as np
      import onnxruntime
      from huggingface_hub import hf_hub_download
      from tokenizers import Tokenizer

      name = os.environ["MODEL"]
      settings = Tokenizer.from_pretrained(name)
      settings.padding = None
      tokenizer = settings.compile()
      has_cuda = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
      options = onnxruntime.SessionOptions()
      options.intra_op_num_threads = int(os.environ["OMP_NUM_THREADS"])
      model = onnxruntime.InferenceSession(
          hf_hub_download(name, "onnx/model.onnx"),
          options,
          providers=["CUDAExecutionProvider" if has_cuda else "CPUExecutionProvider"],
      )

      def embed(text):
          ids = np.array([tokenizer.encode(text).ids])
          inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
          mean = model.run(None, inputs)[0][0].mean(axis=0)
          return mean / np.linalg.norm(mean)

      class Handler(BaseHTTPRequestHandler):
          def do_GET(self):
              # A health check has no query, and runs the model all the same.
              query = parse_qs(urlsplit(self.path).query)
              a, b = (embed(query.get(key, [""])[0]) for key in "ab")
              body = json.dumps({"similarity": round(float(a @ b), 3)}).encode()
              self.send_response(200)
              self.send_header("Content-Length", str(len(body)))
              self.end_headers()
              self.wfile.write(body)

      ThreadingHTTPServer(("", int(os.environ["GPUJOB_PORT_HTTP"])), Handler).serve_forever()
