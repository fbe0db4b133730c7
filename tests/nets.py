from torch import nn


class Net(nn.Module):
    """A model made of named parts and a function that runs them."""

    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.run(self, *args, **kwargs)


def summary(report):
    return [(finding.severity, finding.kind) for finding in report.findings]
