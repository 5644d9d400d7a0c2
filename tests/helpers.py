import torch
from torch.profiler import ProfilerActivity, profile


def randomize(module, scale=0.5):
    """Perturb every weight. A new coupling is the identity, which would prove nothing."""
    with torch.no_grad():
        for parameter in module.parameters():
            fan_in = parameter[0].numel() if parameter.ndim > 1 and len(parameter) else 4
            parameter.add_(torch.randn_like(parameter), alpha=scale / max(fan_in, 1) ** 0.5)
    return module


def peak_bytes(call):
    """The most memory that CPU tensors made during a call hold at once."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return torch.tensor(sizes).cumsum(0).max().item()
