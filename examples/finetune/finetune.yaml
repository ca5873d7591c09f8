# Fine-tunes distilgpt2 on Python's own reference manual. Suspend it, or take its agent down, and it goes on from the
# last checkpoint. It needs a store, and a python3 on the agents or in defaults.image.
# yaml-language-server: $schema=../../crds/gpujob.schema
apiVersion: gpujob.dev/v1
kind: GpuJob
metadata: {name: finetune}
spec:
  workspace: {size: 4Gi}
  defaults:
    python: {packages: [torch, transformers, matplotlib]}
  steps:
    - name: download
      resources: {memory: 2Gi}
      script: |
        #!/usr/bin/env python3
        from transformers import AutoModelForCausalLM, AutoTokenizer

        for loader in AutoTokenizer, AutoModelForCausalLM:
            loader.from_pretrained("distilbert/distilgpt2").save_pretrained("base")
    - name: train
      resources: {cpu: 2, memory: 8Gi, gpu: 1, sharedMemory: 2Gi}
      retries: {limit: 2}
      script: |
        #!/usr/bin/env python3
        import json, os
        from pydoc_data.topics import topics

        import torch
        from torch.utils.data import DataLoader
        from transformers import AutoModelForCausalLM, AutoTokenizer

        STEPS, BATCH, LENGTH, SAVE_EVERY = 40, 4, 64, 10

        def main():
            device = "cuda" if torch.cuda.is_available() else "cpu"
            tokenizer = AutoTokenizer.from_pretrained("base")
            model = AutoModelForCausalLM.from_pretrained("base").to(device).train()
            optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
            losses = []
            if os.path.exists("checkpoint.pt"):
                saved = torch.load("checkpoint.pt", map_location=device)
                model.load_state_dict(saved["model"])
                optimizer.load_state_dict(saved["optimizer"])
                losses = saved["losses"]
            print(f"starting after step {len(losses)}, as {os.environ['USER']} on {device}")

            tokens = tokenizer(" ".join("".join(topics.values()).split()), return_tensors="pt", verbose=False).input_ids[0]
            rows = tokens.unfold(0, LENGTH, LENGTH)
            order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
            remaining = rows[order[len(losses) * BATCH : STEPS * BATCH]]
            for batch in DataLoader(remaining, batch_size=BATCH, num_workers=2):
                batch = batch.to(device)
                loss = model(batch, labels=batch).loss
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                losses.append(loss.item())
                print(f"step {len(losses)}: loss {losses[-1]:.3f}")
                if len(losses) % SAVE_EVERY == 0:
                    # The rename keeps the last checkpoint whole if the step is stopped while it saves.
                    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "losses": losses}, "new.pt")
                    os.replace("new.pt", "checkpoint.pt")
                    print(f"saved step {len(losses)}")
            model.save_pretrained("tuned")
            with open("losses.json", "w") as file:
                json.dump(losses, file)

        if __name__ == "__main__":
            main()
    - name: plot
      script: |
        #!/usr/bin/env python3
        import json

        import matplotlib.pyplot as plt

        with open("losses.json") as file:
            losses = json.load(file)
        plt.plot(range(1, len(losses) + 1), losses)
        plt.xlabel("step")
        plt.ylabel("loss")
        plt.savefig("loss.png")
        print(f"plotted {len(losses)} steps")
