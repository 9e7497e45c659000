"""What the operators of ai.onnx.ml and of onnxruntime do with the rows of a batch."""

from dinfer.ir.dialects.dialect import RowIndependence
from dinfer.ir.dialects.onnx import rows
from dinfer.ir.dialects.rows import indexing, movement
from dinfer.ir.dialects.rows.arithmetic import elementwise
from dinfer.ir.dialects.rows.axes import along, broadcasting, by_first_axis, equation, follow, matrix_product
from dinfer.ir.dialects.rows.sizes import quotient, unknown
from dinfer.ir.dialects.rows.trace import Site, Tracer, table
from dinfer.ir.dialects.rows.values import ACROSS_ROWS, REGROUPS, Unproven, Value
from dinfer.ir.graph import Graph


def _array_feature_extractor(site: Site) -> Value:
    result = indexing.gather(site.data(), movement.reshape(site.data(1), [-1]), -1)
    return result if result.rank > 1 else movement.unsqueeze(result, [0])


def _classifier(site: Site) -> list[Value]:
    classes = max(len(site.option(f"classlabels_{kind}", ())) for kind in ("ints", "int64s", "strings"))
    by_pairs = site.option("vectors_per_class") and not site.option("prob_a")
    return follow(site, "bF -> b,bC", C=unknown() if by_pairs or classes < 2 else classes)


def _one_hot_encoder(site: Site) -> list[Value]:
    return follow(
        site, "... -> ...C", C=len(site.option("cats_int64s", ()) or site.option("cats_strings", ()))
    )


# These take a vector for the features of one row, so rows have to come as a matrix.
_MACHINE_LEARNING = {
    "Binarizer CategoryMapper LabelEncoder": lambda site: site.data().bare,
    "Imputer Normalizer Scaler": equation("bF -> bF"),
    "LinearClassifier SVMClassifier TreeEnsembleClassifier": _classifier,
    "LinearRegressor": lambda site: follow(site, "bF -> bT", T=site.option("targets", 1)),
    "SVMRegressor": equation("bF -> b1"),
    "TreeEnsemble TreeEnsembleRegressor": lambda site: follow(
        site, "bF -> bT", T=site.option("n_targets") or unknown()
    ),
    "FeatureVectorizer": lambda site: follow(site, "bF," * len(site.layer.inputs) + " -> bV"),
    "ArrayFeatureExtractor": _array_feature_extractor,
    "OneHotEncoder": _one_hot_encoder,
}


def _mask(site: Site, place: int) -> str:
    """A vector that is longer than the batch lists the rows' ends, then their starts."""
    if site.has(place) and site.data(place).rank == 1 and site.shape(place)[0] != site.shape(0)[0]:
        raise Unproven(REGROUPS)
    return "b*"


def _attention(site: Site) -> list[Value]:
    width = site.option("qkv_hidden_sizes", [quotient(site.shape(1)[1], 3) or unknown()])[-1]
    return follow(site, f"bSI,,,{_mask(site, 3)},KbNPD,bXYZ -> bSV,KbNTD", V=width)


def _multi_head_attention(site: Site) -> list[Value]:
    query, key, value = (len(site.shape(place)) if site.has(place) else 0 for place in range(3))
    terms = ["bSQ" if query == 3 else "bSNJD", "bLKAB"[:key], "bLV" if value == 3 else "bNLE"]
    return follow(site, f"{','.join(terms)},,{_mask(site, 4)},bXYZ,bNPD,bNPE -> bSV,bNTD,bNTE")


def _skip_normalization(site: Site) -> list[Value]:
    result = broadcasting([site.data(), site.data(1)], [-1])
    return [result, *[along(result, [-1], [1])] * 2, result]


def _embed_normalization(site: Site) -> list[Value]:
    return follow(site, "bS,bS,,,,,,bS,bS -> bSH,b,bSH", H=site.shape(2)[1])


def _rotary_embedding(site: Site) -> list[Value]:
    return follow(site, "b*,bS -> b*" if len(site.shape(1)) == 2 else "b* -> b*")


def _per_image(site: Site) -> Value:
    return by_first_axis(site.data(), [unknown() for _ in site.shape(0)[1:]])


def _fused_product(site: Site) -> Value:
    left, right = (
        movement.transpose(value, [*range(1, value.rank - 1), 0, -1]) if site.option(option) else value
        for value, option in ((site.data(), "transBatchA"), (site.data(1), "transBatchB"))
    )
    return matrix_product(left, right, site.option("transA"), site.option("transB"))


def _fused_convolution(site: Site) -> Value:
    result = rows.convolution(1)(site)
    return broadcasting([result, site.data(3)]) if site.has(3) else result


def _tokenizer(site: Site) -> list[Value]:
    """It pads to the batch's longest row. Only a count of words that ignores the padding is unaffected."""
    names = list(site.layer.writes)
    for name in names:
        for layer in site.graph.consumers.get(name, ()):
            if layer.op_type in ("Flatten", "Identity"):
                names += layer.writes
            elif (
                layer.op_type != "TfIdfVectorizer"
                or site.option("pad_value") in layer.attributes["pool_strings"]
            ):
                raise Unproven(ACROSS_ROWS)
    if site.graph.results.intersection(names):
        raise Unproven(ACROSS_ROWS)
    return follow(site, "b -> bT")


_ONNXRUNTIME = {
    "Tokenizer": _tokenizer,
    "BiasGelu FastGelu Gelu QuickGelu": elementwise(),
    "BiasAdd": equation("...C,,...C -> ...C"),
    "BiasSplitGelu": equation("...C -> ...H"),
    "DequantizeLinear QuantizeLinear": rows.quantization,
    "QLinearAdd QLinearMul": lambda site: broadcasting([site.data(), site.data(3)]),
    "QLinearLeakyRelu QLinearSigmoid": equation("... -> ..."),
    "QLinearSoftmax": lambda site: rows.softmax(site, site.option("opset")),
    "QLinearConcat": lambda site: movement.concatenate(
        [site.data(place) for place in range(2, len(site.layer.inputs), 3)], site.option("axis")
    ),
    "QLinearGlobalAveragePool": lambda site: follow(
        site, "bHWC -> b11C" if site.option("channels_last") else "bCHW -> bC11"
    ),
    "NhwcConv NhwcMaxPool QLinearAveragePool QLinearConv": _per_image,
    "FusedConv": _fused_convolution,
    "GroupNorm": equation("b* -> b*"),
    "FusedGemm": rows.gemm,
    "QGemm": lambda site: rows.gemm(site, right=3, bias=6),
    "FusedMatMul TransposeMatMul": _fused_product,
    "MatMulIntegerToFloat": rows.integer_product(1, 2, 4),
    "MatMulBnb4 MatMulNBits": lambda site: follow(site, "...K -> ...N", N=site.option("N")),
    "GatherBlockQuantized": lambda site: follow(
        site, "VD,... -> " + ("V..." if site.option("gather_axis") else "...H")
    ),
    "CDist": equation("mK,nK -> mn"),
    "DynamicQuantizeMatMul": lambda site: matrix_product(
        along(site.data(), range(site.data().rank)), site.data(1)
    ),
    "Attention": _attention,
    "MultiHeadAttention": _multi_head_attention,
    "EmbedLayerNormalization": _embed_normalization,
    "SkipLayerNormalization SkipSimplifiedLayerNormalization": _skip_normalization,
    "RelativePositionBias": equation(" -> 1HQK"),
    "RotaryEmbedding": _rotary_embedding,
}

_RULES = rows.RULES | table(_MACHINE_LEARNING, "ai.onnx.ml:") | table(_ONNXRUNTIME, "com.microsoft:")


def row_independence(graph: Graph) -> RowIndependence:
    return Tracer(graph, _RULES, trusts_shapes=True).judge()
