# Prepares data on a CPU agent, tries several learning rates on GPU agents, and picks the best model. The files pass
# through the store, so the agents share no folder. Another job with other rates takes the prepared data from the cache.
# yaml-language-server: $schema=../../crds/gpujob.schema
apiVersion: gpujob.dev/v1
kind: GpuJob
metadata: {name: rates}
spec:
  parameters: {rates: "0.0001,0.001,0.01,0.05"}
  steps:
    - name: prepare
      cache: true
      artifacts: {points: out}
      script: |
        #!/usr/bin/env python3
        import json, pathlib, random
        random.seed(1)
        pathlib.Path("out").mkdir()
        for part in ("train", "test"):
            points = [(x / 10, 3 * x / 10 + random.gauss(0, 0.1)) for x in range(50)]
            pathlib.Path("out", f"{part}.json").write_text(json.dumps(points))

    - name: train
      uses: [{step: prepare, artifact: points, path: data}]
      array: {valuesFrom: 'parameters.rates.split(",")'}
      resources: {gpu: 1}
      outputs: [loss]
      artifacts: {model: model.json}
      script: |
        #!/usr/bin/env python3
        import json, os, pathlib
        train, test = (json.loads(pathlib.Path("data", name).read_text()) for name in ("train.json", "test.json"))
        rate, slope = float(os.environ["GPUJOB_VALUE"]), 0.0
        for _ in range(30):
            slope -= rate * sum(2 * x * (slope * x - y) for x, y in train) / len(train)
        loss = sum((slope * x - y) ** 2 for x, y in test) / len(test)
        pathlib.Path("model.json").write_text(json.dumps({"rate": rate, "slope": slope, "loss": loss}))
        pathlib.Path(os.environ["GPUJOB_OUTPUTS"], "loss").write_text(f"{loss:.4f}")

    - name: pick
      uses: [{step: train, artifact: model, path: models}]
      artifacts: {best: best.json}
      script: |
        #!/usr/bin/env python3
        import json, pathlib, shutil
        # Each index has a folder: models/0, models/1 and so on.
        models = pathlib.Path("models").glob("*/model.json")
        shutil.copy(min(models, key=lambda model: json.loads(model.read_text())["loss"]), "best.json")
