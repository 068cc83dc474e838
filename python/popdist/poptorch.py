"""PopTorch's options, filled in from the launcher."""

import popdist
import poptorch


class Options(poptorch.Options):
    """Has this instance's index and its number of replicas."""

    def __init__(self, ipus_per_replica: int | None = None) -> None:
        super().__init__()
        if ipus_per_replica and not popdist.checkNumIpusPerReplica(ipus_per_replica):
            raise RuntimeError(
                f"the model needs {ipus_per_replica} IPUs for each replica, but "
                f"POPDIST_NUM_IPUS_PER_REPLICA is {popdist.getNumIpusPerReplica()}"
            )
        self.Distributed.configureProcessId(popdist.getInstanceIndex(), popdist.getNumInstances())
        self.replicationFactor(popdist.getNumLocalReplicas())
