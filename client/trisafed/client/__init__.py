"""A device's side of a federation."""

import os

# gRPC's fork handlers can hang or crash a child, such as a DataLoader worker, that is forked while
# a stream is open. Such a child has no use for the connection. This must precede `import grpc`.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # or it prints every reconnection

from trisafed.client.client import Client
from trisafed.client.task import Task
from trisafed.common.errors import TrisaFedError

__all__ = ["Client", "Task", "TrisaFedError"]
