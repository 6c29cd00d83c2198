"""What `doctor` can learn only from torch."""

from typing import Any

import torch

from stepbench.worker.session import Session
from stepbench.worker.timer import time_call


def probe(session: Session) -> dict[str, Any]:
    matrix = torch.randn(512, 512)
    seconds = [time_call(lambda: matrix @ matrix, torch.device("cpu"))[0] for _ in range(220)]
    return {
        "version": torch.__version__,
        "cuda": torch.version.cuda,
        "threads": torch.get_num_threads(),
        "cards": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
        "seconds": seconds[20:],
    }
