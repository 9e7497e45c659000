"""How many operands TFLite's operators need. The schema does not say, and LiteRT often does not check."""

from collections.abc import Iterable

_BY_COUNT = {
    0: "CALL_ONCE HASHTABLE STABLEHLO_COMPOSITE STABLEHLO_IOTA VAR_HANDLE",
    2: """ADD ARG_MAX ARG_MIN ASSIGN_VARIABLE ATAN2 BATCH_MATMUL BITWISE_XOR BROADCAST_ARGS BROADCAST_TO
        CONV_2D CONV_3D CUMSUM DEPTHWISE_CONV_2D DIV EMBEDDING_LOOKUP EQUAL EXPAND_DIMS FILL FLOOR_DIV
        FLOOR_MOD FULLY_CONNECTED GATHER GATHER_ND GREATER GREATER_EQUAL LESS LESS_EQUAL LOGICAL_AND
        LOGICAL_OR LSH_PROJECTION MATRIX_SET_DIAG MAXIMUM MEAN MINIMUM MIRROR_PAD MUL MULTINOMIAL NOT_EQUAL
        PAD PADV2 POW PRELU REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD RESIZE_BILINEAR
        RESIZE_NEAREST_NEIGHBOR REVERSE_SEQUENCE REVERSE_V2 RFFT2D RIGHT_SHIFT SEGMENT_SUM SPLIT
        SQUARED_DIFFERENCE SUB SUM TILE TOPK_V2 TRANSPOSE""",
    3: """BATCH_TO_SPACE_ND CONV_3D_TRANSPOSE DYNAMIC_UPDATE_SLICE HASHTABLE_FIND HASHTABLE_IMPORT
        HASHTABLE_LOOKUP RANGE SCATTER_ND SELECT SELECT_V2 SLICE SPACE_TO_BATCH_ND SPLIT_V TRANSPOSE_CONV
        UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_MIN UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_SUM""",
    4: "ONE_HOT SPARSE_TO_DENSE STRIDED_SLICE",
    5: "EMBEDDING_LOOKUP_SPARSE NON_MAX_SUPPRESSION_V4 RNN UNIDIRECTIONAL_SEQUENCE_RNN",
    6: "NON_MAX_SUPPRESSION_V5",
    9: "BIDIRECTIONAL_SEQUENCE_RNN",
}
_FEWEST_INPUTS = {op_type: count for count, op_types in _BY_COUNT.items() for op_type in op_types.split()}
_WITH_OPTIONAL_INPUTS = set(
    """BIDIRECTIONAL_SEQUENCE_RNN CONV_2D CONV_3D CONV_3D_TRANSPOSE DEPTHWISE_CONV_2D FULLY_CONNECTED
    LSH_PROJECTION PAD PADV2 TRANSPOSE_CONV""".split()
)
_WITHOUT_OUTPUTS = {"ASSIGN_VARIABLE", "CALL_ONCE", "HASHTABLE_IMPORT", "IF", "WHILE"}
_BASIC_LSTM_INPUTS = 5

# The operands whose values decide the shape of the result.
SHAPED_BY = {
    op: places
    for places, ops in {
        (
            0,
        ): "CONV_3D_TRANSPOSE FILL RANDOM_STANDARD_NORMAL RANDOM_UNIFORM SPLIT TRANSPOSE_CONV UNIQUE WHERE",
        (1,): "ARG_MAX ARG_MIN BROADCAST_TO EXPAND_DIMS MEAN MIRROR_PAD MULTINOMIAL ONE_HOT PAD PADV2 "
        "REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD RESHAPE RESIZE_BILINEAR "
        "RESIZE_NEAREST_NEIGHBOR RFFT2D SEGMENT_SUM SPARSE_TO_DENSE SUM TILE TOPK_V2 TRANSPOSE",
        (2,): "NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND SLICE UNSORTED_SEGMENT_MAX "
        "UNSORTED_SEGMENT_MIN UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_SUM",
        (1, 2): "BATCH_TO_SPACE_ND DILATE SPACE_TO_BATCH_ND SPLIT_V",
        (0, 1, 2): "RANGE",
        (1, 2, 3): "STRIDED_SLICE",
    }.items()
    for op in ops.split()
}


def lacks_an_input(op_type: str, inputs: tuple[str, ...]) -> bool:
    given = {place for place, name in enumerate(inputs) if name}
    return not given.issuperset(_required_places(op_type, len(inputs), given))


def _required_places(op_type: str, count: int, given: set[int]) -> Iterable[int]:
    match op_type:
        case "LSTM" if count == _BASIC_LSTM_INPUTS:
            return range(count)
        case "LSTM" | "UNIDIRECTIONAL_SEQUENCE_LSTM":
            return _lstm_places(given, weights=1, state=18)
        case "BIDIRECTIONAL_SEQUENCE_LSTM":
            return (*_lstm_places(given, 1, 35, auxiliary=40), *_lstm_places(given, 18, 37, auxiliary=44))
        case "SVDF":
            return (0, 1, 2, 4)  # all but the bias
    fewest = _FEWEST_INPUTS.get(op_type, 1)
    return range(fewest if op_type in _WITH_OPTIONAL_INPUTS else max(fewest, count))


def _lstm_places(given: set[int], weights: int, state: int, auxiliary: int = 0) -> Iterable[int]:
    """The data, both states, and each gate's weights and bias. The first gate may be left out whole."""
    starts = [weights, weights + 4, weights + 11]  # of runs with one operand for each gate
    if auxiliary and auxiliary + 1 in given:
        starts.append(auxiliary)
    gates = [{start + gate for start in starts} for gate in range(4)]
    return {0, state, state + 1}.union(*(gates if weights in given else gates[1:]))


def lacks_an_output(op_type: str, outputs: tuple[str, ...]) -> bool:
    return not all(outputs) or not (outputs or op_type in _WITHOUT_OUTPUTS)
