"""The ops that have methods of their own. Libraries probe for these with `hasattr`."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from popart._errors import popart_exception, translated
from popart._internal.ir.view import Region
from popart._internal.ir.views import Graph, Op


class _RunsOneGraph(Op):
    def getCalledGraph(self) -> Graph:
        return self.getCalledGraphs()[0]

    def opInToSubgraphInIndex(self, index: int) -> int:
        return index - self.omitted

    def subgraphInToOpInIndex(self, index: int) -> int:
        return index + self.omitted

    def opOutToSubgraphOutIndex(self, index: int) -> int:
        return index

    subgraphOutToOpOutIndex = opOutToSubgraphOutIndex

    def connectInTensor(self, index: int, id: str) -> None:
        inputs = self.handle.inputs
        if index - self.omitted != len(inputs):
            return super().connectInTensor(index, id)
        with translated():
            self.handle.reconnect([*inputs, self.getGraph().getTensor(id).handle])

    def createAndConnectOutTensor(self, index: int, id: str) -> None:
        """For an output that the graph has gained."""
        with translated():
            self.handle.reconnect(self.handle.inputs)
        like = self.getCalledGraph().handle.outputs[index]
        self.ir.owner._adopt(self.handle.outputs[index], id, like=like)

    def addModified(self, index: int, regions: Iterable[Region]) -> None:
        if not all(region.isEmpty() for region in regions):
            modifies = {*self.handle.attrs.get("modifies", ()), index - self.omitted}
            with translated():
                self.handle.set_attr("modifies", sorted(modifies))


class _Call(_RunsOneGraph, types=["Call"]):
    pass


class _Loop(_RunsOneGraph, types=["Loop"]):
    omitted = 2  # The trip count and the condition, as in ONNX.

    def getTripCountValue(self) -> int:
        return int(self.handle.attrs["count"][0])

    def setTripCountValue(self, count: int) -> None:
        with translated():
            self.handle.set_attr("count", count)

    def getNumExplicitInputs(self) -> int:
        """The inputs up to the last one that an output feeds."""
        return self.omitted + len(self.handle.outputs)

    def addLoopInput(self, index: int, id: str, body_id: str, overwrite: bool) -> None:
        """Inserts an input that no output feeds, here and in the body."""
        if overwrite or not self.getNumExplicitInputs() <= index:
            raise popart_exception(f"{self.debugName()} can only gain an input that is not carried")
        position, body = index - self.omitted, self.getCalledGraph().handle
        inputs, x = self.handle.inputs, self.getGraph().getTensor(id).handle
        modifies = [at + (at >= position) for at in self.handle.attrs.get("modifies", ())]
        with translated():
            parameter = body.add_input(x.shape, x.dtype)
            body.move_input(parameter, position)
            self.handle.reconnect([*inputs[:position], x, *inputs[position:]])
            self.handle.set_attr("modifies", modifies)
        self.ir.owner._adopt(parameter, body_id, like=x)

    def addLoopOutput(self, index: int, id: str, body_id: str, overwrite: bool) -> None:
        """Makes an existing output carry another tensor of the body."""
        if not (overwrite and self.hasOutput(index) and self.outId(index) == id):
            raise popart_exception(f"{self.debugName()} can only change what an output carries")
        body = self.getCalledGraph()
        outputs = body.handle.outputs
        outputs[index] = body.getTensor(body_id).handle
        body.handle.set_outputs(outputs)


class _IpuCopy(Op, types=["IpuCopy"]):
    def getSourceIpu(self, id: str | None = None) -> int:
        return int(self.notes["source_ipu"])

    def getDestIpu(self) -> int:
        return self.getVirtualGraphId()


# What follows only tunes an IPU. It is kept, and has no effect.


class _Planned(Op, types=["Gather", "GroupedGather", "Scatter", "ScatterReduce"]):
    def getAvailableMemoryProportion(self) -> float | None:
        return self.notes.get("memory_proportion")

    def setAvailableMemoryProportion(self, value: float | None) -> None:
        self.notes["memory_proportion"] = value


class _MatMul(_Planned, types=["MatMul"]):
    def useFullyConnectedPass(self) -> bool:
        return bool(self.notes.get("fully_connected_pass"))

    def setUseFullyConnectedPass(self, value: bool) -> None:
        self.notes["fully_connected_pass"] = value


@dataclass
class MultiConvOptions:
    availableMemoryProportions: list[float] = field(default_factory=list)


class _Conv(Op, types=["Conv"]):
    def getConvOptions(self) -> MultiConvOptions:
        return replace(self.notes.get("options", MultiConvOptions()))

    def setConvOptions(self, options: MultiConvOptions) -> None:
        self.notes["options"] = replace(options)
