# Works out which learning rates suit the data, tries them all, picks the best, and publishes it if it is good enough.
#
#   prepare ─┬─ train (one index for each rate) ── pick ─┬─ publish ── report
#            └─ baseline ────────────────────────────────┘
# yaml-language-server: $schema=../../crds/gpujob.schema
apiVersion: gpujob.dev/v1
kind: GpuJob
metadata: {name: rate-sweep}
spec:
  parameters: {epochs: "30", publish: "false"}
  workspace: {size: 100Mi}
  steps:
    - name: prepare
      outputs: [rates]
      script: |
        #!/usr/bin/env python3
        import json, os, pathlib, random
        random.seed(1)
        points = [(x / 10, 3 * x / 10 + random.gauss(0, 0.1)) for x in range(50)]
        pathlib.Path("points.json").write_text(json.dumps(points))
        # Gradient descent diverges above this rate.
        limit = len(points) / sum(x * x for x, _ in points)
        rates = [f"{limit * share:.2g}" for share in (0.001, 0.01, 0.1, 0.5)]
        pathlib.Path(os.environ["GPUJOB_OUTPUTS"], "rates").write_text("\n".join(rates))

    - name: train
      array: {valuesFrom: steps.prepare.outputs.rates}
      inputs: {EPOCHS: parameters.epochs}
      resources: {gpu: 1}
      script: |
        #!/usr/bin/env python3
        import json, os, pathlib
        points = json.loads(pathlib.Path("points.json").read_text())
        rate, slope = float(os.environ["GPUJOB_VALUE"]), 0.0
        for _ in range(int(os.environ["EPOCHS"])):
            slope -= rate * sum(2 * x * (slope * x - y) for x, y in points) / len(points)
        loss = sum((slope * x - y) ** 2 for x, y in points) / len(points)
        print(f"rate {rate}: loss {loss:.4f}")
        model = {"rate": rate, "slope": slope, "loss": loss}
        pathlib.Path(f"model-{os.environ['GPUJOB_INDEX']}.json").write_text(json.dumps(model))

    - name: pick
      # A rerun with fewer rates would leave old models behind, so this reads only those of the present indexes.
      inputs: {TRAINED: steps.train.completedIndexes}
      outputs: [model, loss]
      script: |
        #!/usr/bin/env python3
        import json, os, pathlib
        models = [f"model-{index}.json" for index in os.environ["TRAINED"].split()]
        losses = {name: json.loads(pathlib.Path(name).read_text())["loss"] for name in models}
        best = min(losses, key=losses.get)
        pathlib.Path(os.environ["GPUJOB_OUTPUTS"], "model").write_text(best)
        pathlib.Path(os.environ["GPUJOB_OUTPUTS"], "loss").write_text(f"{losses[best]:.4f}")

    - name: baseline
      needs: [prepare]
      outputs: [loss]
      script: |
        #!/usr/bin/env python3
        import json, os, pathlib, statistics
        points = json.loads(pathlib.Path("points.json").read_text())
        loss = statistics.pvariance(y for _, y in points)
        pathlib.Path(os.environ["GPUJOB_OUTPUTS"], "loss").write_text(f"{loss:.4f}")

    - name: publish
      needs: [pick, baseline]
      if: parameters.publish == "true" && double(steps.pick.outputs.loss) < double(steps.baseline.outputs.loss)
      inputs: {MODEL: steps.pick.outputs.model}
      script: cp -v "$MODEL" published.json

    - name: report
      when: Always
      inputs:
        TRAINING: steps.train.phase
        PUBLISHING: steps.publish.phase
        LOSS: 'has(steps.pick.outputs.loss) ? steps.pick.outputs.loss : "unknown"'
      script: echo "training $TRAINING with loss $LOSS, publishing $PUBLISHING"
