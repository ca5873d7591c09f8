# Data-parallel training on two agents that have PyTorch on their PATH. For GPUs, add resources.gpu, use the nccl
# backend, and pass --nproc-per-node "$GPUJOB_GPUS".
# yaml-language-server: $schema=../../crds/gpujob.schema
apiVersion: gpujob.dev/v1
kind: GpuJob
metadata: {name: torchrun}
spec:
  steps:
    - name: train
      nodes: 2
      resources: {cpu: 1, memory: 2Gi}
      script: |
        torchrun --nnodes "$NNODES" --node-rank "$NODE_RANK" --master-addr "$MASTER_ADDR" --master-port "$MASTER_PORT" \
          --local-addr "$(echo "$GPUJOB_HOSTS" | cut -d, -f$((NODE_RANK + 1)))" train.py
      files:
        - name: train.py
          content: |
            import torch
            import torch.distributed as dist

            dist.init_process_group("gloo")
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            # Alone, rank 0 would learn 2 and rank 1 would learn 4.
            x, y = torch.ones(1, 1), torch.full((1, 1), 2.0 + 2 * dist.get_rank())
            for _ in range(100):
                optimizer.zero_grad()
                torch.nn.functional.mse_loss(model(x), y).backward()
                optimizer.step()
            weight = model.module.weight.item()
            print(f"rank {dist.get_rank()} of {dist.get_world_size()} learned {weight:.3f}", flush=True)
            assert abs(weight - 3) < 1e-3
            dist.barrier()
            dist.destroy_process_group()
