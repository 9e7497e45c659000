"""Float layers that an engine turns into integer ones, so long as it finds them as the file has them."""

from dinfer.ir.dialects import Trait, get_dialect
from dinfer.ir.graph import Graph


def quantized_groups(graph: Graph) -> frozenset[str]:
    """The names of the layers between a Dequantize and a Quantize: one layer, and perhaps its activation."""
    dialect = get_dialect(graph.dialect)
    traits = {layer: dialect.traits(graph, layer) for layer in graph.layers}
    names: set[str] = set()
    for layer, found in traits.items():
        if Trait.DEQUANTIZE not in found:
            continue
        for reader in (x for name in layer.writes for x in graph.consumers.get(name, ())):
            if reader.name in names:
                continue
            after = [x for name in reader.writes for x in graph.consumers.get(name, ())]
            activations = [x for x in after if Trait.ACTIVATION in traits[x]]
            after += [y for x in activations for y in graph.consumers.get(x.outputs[0], ())]
            if any(Trait.QUANTIZE in traits[x] for x in after):
                names.update(x.name for x in (reader, *activations))
    return frozenset(names)
