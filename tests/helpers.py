import torch


def randomize(module, scale=0.5):
    """Perturb every weight. A new coupling is the identity, which would prove nothing."""
    with torch.no_grad():
        for parameter in module.parameters():
            fan_in = parameter[0].numel() if parameter.ndim > 1 and len(parameter) else 4
            parameter.add_(torch.randn_like(parameter), alpha=scale / max(fan_in, 1) ** 0.5)
    return module
