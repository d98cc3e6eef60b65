"""A stand-in for the kubelet that speaks its real gRPC protocols. It starts no container.

`Kubelet` needs no API server. `harness.kubelet.node.Node` joins it to a real control plane.
"""

from .core import Kubelet
from .pods import RESOURCE, Container, Pod, make_claim, make_pod

__all__ = ["RESOURCE", "Container", "Kubelet", "Pod", "make_claim", "make_pod"]
