"""Uses of PyTorch and the libraries built on it. Models come from configurations, so nothing is downloaded."""

import gc
import io
import tempfile

from registry import DEVICE, report, rounds, use


def seeded_torch():
    import torch

    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    # Filling would hide a read of memory that nothing wrote, and adds kernels that real programs do not launch.
    torch.utils.deterministic.fill_uninitialized_memory = False
    return torch


def perceptron(torch):
    nn = torch.nn
    return nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 4))


def train(torch, model, loss_of, steps=4):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-2)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = loss_of()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@use
def transformers_peft():
    torch = seeded_torch()
    import peft
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=256, hidden_size=128, intermediate_size=256, num_hidden_layers=2, num_attention_heads=4
    )
    base = transformers.LlamaForCausalLM(config).to(DEVICE, torch.bfloat16)
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))
    tokens = torch.randint(3, 256, (4, 32)).to(DEVICE)
    report("losses", train(torch, model, lambda: model(input_ids=tokens, labels=tokens).loss))
    merged = model.merge_and_unload().eval()
    report("tokens", merged.generate(tokens[:2, :8], max_new_tokens=8, do_sample=True, pad_token_id=0))


@use
def lightning_mixed_precision():
    torch = seeded_torch()
    import lightning
    from lightning.pytorch.plugins.environments import LightningEnvironment

    losses = []

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = perceptron(torch)

        def training_step(self, batch):
            loss = torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])
            losses.append(loss.item())
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 1e-2)

    data = torch.utils.data.TensorDataset(torch.randn(128, 32), torch.randint(4, (128,)))
    loader = torch.utils.data.DataLoader(data, 32, shuffle=True, num_workers=1, pin_memory=True)
    with tempfile.TemporaryDirectory() as folder:
        trainer = lightning.Trainer(
            accelerator=DEVICE,
            devices=1,
            # Left to itself, Lightning starts MPI to ask whether it runs in a cluster.
            plugins=[LightningEnvironment()],
            precision="16-mixed",
            max_epochs=2,
            gradient_clip_val=1.0,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            default_root_dir=folder,
        )
        trainer.fit(Classifier(), loader)
        saved = torch.load(trainer.checkpoint_callback.best_model_path, weights_only=False)
    report("losses", losses)
    report("checkpoint", saved["state_dict"]["net.0.weight"])


@use
def timm_vision():
    torch = seeded_torch()
    import timm
    import torchvision

    images, labels = torch.randn(8, 3, 64, 64).to(DEVICE), torch.randint(10, (8,)).to(DEVICE)
    net = timm.create_model("resnet10t", num_classes=10).to(DEVICE, memory_format=torch.channels_last)
    report("resnet losses", train(torch, net, lambda: torch.nn.functional.cross_entropy(net(images), labels), 3))
    vit = timm.create_model("vit_tiny_patch16_224", img_size=64, depth=2, num_classes=10).to(DEVICE).eval()
    with torch.inference_mode(), torch.autocast(DEVICE):
        report("vit logits", vit(images))
    corners = torch.rand(200, 2).to(DEVICE) * 50
    report("kept boxes", torchvision.ops.nms(torch.cat([corners, corners + 20], 1), corners[:, 0], 0.3))


@use
def torch_compile_training():
    torch = seeded_torch()

    model = perceptron(torch).to(DEVICE)
    x, y = torch.randn(64, 32).to(DEVICE), torch.randn(64, 4).to(DEVICE)
    # Otherwise reductions are tuned by timing, and each choice rounds differently.
    compiled = torch.compile(model, options={"deterministic": True})
    report("losses", train(torch, model, lambda: (compiled(x) - y).square().mean()))


@use
def torch_geometric():
    torch = seeded_torch()
    from torch_geometric import nn

    model = torch.nn.ModuleList([nn.GCNConv(16, 32), nn.GATConv(32, 4)]).to(DEVICE)
    x, edges, y = (t.to(DEVICE) for t in (torch.randn(200, 16), torch.randint(200, (2, 900)), torch.randint(4, (200,))))

    def loss():
        return torch.nn.functional.cross_entropy(model[1](model[0](x, edges).relu(), edges), y)

    report("losses", train(torch, model, loss))


@use
def torch_graphed_training():
    torch = seeded_torch()

    model = perceptron(torch).cuda()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2, capturable=True, fused=True)
    x, y = torch.randn(64, 32).cuda(), torch.randn(64, 4).cuda()

    def step():
        loss = (model(x) - y).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
            optimizer.zero_grad()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = step()
    losses = []
    for _ in range(20):
        x.copy_(torch.randn(64, 32).pin_memory(), non_blocking=True)
        graph.replay()
        losses.append(loss.clone())
    report("losses", torch.stack(losses))
    report("weights", model[0].weight)


@use
def torch_recurrent_and_linalg():
    torch = seeded_torch()

    lstm = torch.nn.LSTM(16, 32, 2, dropout=0.1).to(DEVICE)
    sequence = torch.randn(12, 4, 16).to(DEVICE)
    report("lstm losses", train(torch, lstm, lambda: (lstm(sequence)[0] - 1).square().mean()))
    a = torch.randn(4, 48, 48, dtype=torch.float64).to(DEVICE)
    positive = a @ a.mT + torch.eye(48, device=DEVICE)
    report("cholesky", torch.linalg.cholesky(positive))
    report("eigenvalues", torch.linalg.eigvalsh(positive))
    report("solution", torch.linalg.solve(a, positive))
    report("least squares", torch.linalg.lstsq(a[0, :, :8], a[1]).solution)
    report("spectrogram", torch.stft(a.flatten(), 128, window=a[0].flatten()[:128], return_complex=True).abs())
    report("samples", torch.multinomial(positive[0].softmax(-1), 4))
    saved = io.BytesIO()
    torch.save(lstm.state_dict(), saved)
    report("reloaded", torch.load(io.BytesIO(saved.getvalue()))["weight_hh_l1"])


def train_rank(rank):
    torch = seeded_torch()

    model = torch.nn.parallel.DistributedDataParallel(perceptron(torch).to(DEVICE))
    x, y = torch.randn(2, 64, 32)[rank].to(DEVICE), torch.randn(2, 64, 4)[rank].to(DEVICE)
    losses = train(torch, model, lambda: (model(x) - y).square().mean())
    for turn in range(2):
        if turn == rank:
            report(f"losses of rank {rank}", losses)
            report(f"weights of rank {rank}", model.module[0].weight)
        torch.distributed.barrier()


def gloo_rank(rank, store):
    import torch

    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    own_rounds = rounds()
    while True:
        # Both ranks must do the same number of rounds.
        goes_on = [next(own_rounds, False)]
        torch.distributed.broadcast_object_list(goes_on)
        if not goes_on[0]:
            break
        train_rank(rank)
    # No model may outlive its group. In PyTorch 2.11 its destructor would keep the GIL while it waits for gloo's
    # threads, which may need the GIL.
    gc.collect()
    torch.distributed.destroy_process_group()


@use
def two_ranks_with_gloo():
    import torch

    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(gloo_rank, (f"{folder}/store",), 2, start_method="fork")
