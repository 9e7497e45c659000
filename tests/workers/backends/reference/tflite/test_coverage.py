"""Which TFLite operators have a kernel."""

from dinfer.ir.dialects.tflite.tables import enum_names, schema
from dinfer_workers.backends.reference.kernel import KernelTable, kernel_table
from tests.support import corpus

READ_BY_ARM_NN = """
    ABS ADD ARG_MAX ARG_MIN AVERAGE_POOL_2D BATCH_MATMUL BATCH_TO_SPACE_ND BROADCAST_TO CAST CEIL
    CONCATENATION CONV_2D CONV_3D DEPTH_TO_SPACE DEPTHWISE_CONV_2D DEQUANTIZE DIV ELU EQUAL EXP EXPAND_DIMS
    FLOOR_DIV FULLY_CONNECTED GATHER GATHER_ND GELU GREATER GREATER_EQUAL HARD_SWISH L2_NORMALIZATION
    LEAKY_RELU LESS LESS_EQUAL LOCAL_RESPONSE_NORMALIZATION LOG LOG_SOFTMAX LOGICAL_NOT LOGISTIC
    MAX_POOL_2D MAXIMUM MEAN MINIMUM MIRROR_PAD MUL NEG NOT_EQUAL PACK PAD PADV2 POW PRELU QUANTIZE
    REDUCE_MAX REDUCE_MIN REDUCE_PROD RELU RELU6 RESHAPE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_V2
    RSQRT SCATTER_ND SHAPE SIN SLICE SOFTMAX SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT SPLIT_V SQRT SQUARE
    SQUARED_DIFFERENCE SQUEEZE STRIDED_SLICE SUB SUM TANH TILE TRANSPOSE TRANSPOSE_CONV
    UNIDIRECTIONAL_SEQUENCE_LSTM UNPACK CUSTOM:TFLite_Detection_PostProcess
"""


def builtins():
    return {name for name in kernel_table("tflite").operators() if not name.startswith("CUSTOM:")}


def test_there_are_at_least_125_builtins_and_the_schema_knows_each():
    assert builtins() <= set(enum_names(schema.BuiltinOperator).values())
    assert len(builtins()) >= 125


def test_every_operator_that_arm_nn_reads():
    assert set(READ_BY_ARM_NN.split()) <= set(kernel_table("tflite").operators())


def test_every_builtin_in_the_corpus():
    used = {op for name in corpus.names(".tflite") for op in corpus.entry(name)["ops"]}
    assert {op for op in used if not op.startswith("CUSTOM:")} <= builtins()


def test_a_table_lists_its_operators_with_their_limits():
    table = KernelTable()

    @table.register("C", "A")
    def limited(site):
        """float32 only.

        A remark for maintainers.
        """

    table.register("B")(lambda site: None)
    assert list(table.operators().items()) == [("A", "float32 only."), ("B", ""), ("C", "float32 only.")]
