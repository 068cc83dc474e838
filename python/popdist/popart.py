"""PopART's options and device, filled in from the launcher."""

import popart
import popdist


def configureSessionOptions(opts: popart.SessionOptions) -> None:
    """Sets how many replicas there are, here and in all, and which are this instance's."""
    opts.replicatedGraphCount = popdist.getNumLocalReplicas()
    opts.enableReplicatedGraphs = opts.replicatedGraphCount > 1
    opts.enableDistributedReplicatedGraphs = popdist.getNumInstances() > 1
    opts.globalReplicationFactor = popdist.getNumTotalReplicas()
    opts.globalReplicaOffset = popdist.getReplicaIndexOffset()


def getDevice(
    ipusPerReplica: int = 0,
    connectionType: popart.DeviceConnectionType = popart.DeviceConnectionType.Always,
) -> popart.DeviceInfo:
    """A device that is large enough for this instance's replicas."""
    needed = (ipusPerReplica or popdist.getNumIpusPerReplica()) * popdist.getNumLocalReplicas()
    return popart.DeviceManager().acquireAvailableDevice(
        1 << (needed - 1).bit_length(), connectionType=connectionType
    )
