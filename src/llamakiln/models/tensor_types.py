"""ggml's ways of storing numbers, and the names that whole files go by."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TensorType:
    name: str
    block: int
    """How many values are stored together."""
    block_bytes: int
    row_bytes: int = 0
    """The scales that each row has besides its blocks."""

    def size(self, values: int, rows: int = 1) -> int:
        return values * self.block_bytes // self.block + (rows * self.row_bytes if values else 0)

    @property
    def quantised(self) -> bool:
        return self.block > 1 or self.name == "F8_E4M3"


TENSOR_TYPES = {
    0: TensorType("F32", 1, 4),
    1: TensorType("F16", 1, 2),
    2: TensorType("Q4_0", 32, 18),
    3: TensorType("Q4_1", 32, 20),
    6: TensorType("Q5_0", 32, 22),
    7: TensorType("Q5_1", 32, 24),
    8: TensorType("Q8_0", 32, 34),
    9: TensorType("Q8_1", 32, 36),
    10: TensorType("Q2_K", 256, 84),
    11: TensorType("Q3_K", 256, 110),
    12: TensorType("Q4_K", 256, 144),
    13: TensorType("Q5_K", 256, 176),
    14: TensorType("Q6_K", 256, 210),
    15: TensorType("Q8_K", 256, 292),
    16: TensorType("IQ2_XXS", 256, 66),
    17: TensorType("IQ2_XS", 256, 74),
    18: TensorType("IQ3_XXS", 256, 98),
    19: TensorType("IQ1_S", 256, 50),
    20: TensorType("IQ4_NL", 32, 18),
    21: TensorType("IQ3_S", 256, 110),
    22: TensorType("IQ2_S", 256, 82),
    23: TensorType("IQ4_XS", 256, 136),
    24: TensorType("I8", 1, 1),
    25: TensorType("I16", 1, 2),
    26: TensorType("I32", 1, 4),
    27: TensorType("I64", 1, 8),
    28: TensorType("F64", 1, 8),
    29: TensorType("IQ1_M", 256, 56),
    30: TensorType("BF16", 1, 2),
    34: TensorType("TQ1_0", 256, 54),
    35: TensorType("TQ2_0", 256, 66),
    39: TensorType("MXFP4", 32, 17),
    40: TensorType("NVFP4", 64, 36),
    41: TensorType("Q1_0", 128, 18),
    42: TensorType("Q2_0", 64, 18),
    43: TensorType("F8_E4M3", 1, 1),
}

IK_TENSOR_TYPES = {
    133: TensorType("Q6_0", 32, 26),
    134: TensorType("IQ1_BN", 64, 13, 2),
    135: TensorType("IQ2_BN", 64, 16, 4),
    137: TensorType("IQ2_K", 256, 76),
    138: TensorType("IQ3_K", 256, 110),
    139: TensorType("IQ4_K", 256, 144),
    140: TensorType("IQ5_K", 256, 176),
    141: TensorType("IQ6_K", 256, 212),
    144: TensorType("IQ4_KS", 256, 136, 4),
    145: TensorType("IQ2_KS", 256, 70, 2),
    146: TensorType("IQ4_KSS", 256, 128, 4),
    151: TensorType("Q8_KV", 32, 32, 8),
    152: TensorType("IQ5_KS", 256, 168, 4),
    153: TensorType("IQ2_KT", 256, 68, 4),
    154: TensorType("IQ3_KT", 256, 100, 4),
    155: TensorType("IQ4_KT", 256, 128, 4),
    156: TensorType("IQ3_KS", 256, 102, 2),
    157: TensorType("IQ2_KL", 256, 86, 2),
    158: TensorType("IQ1_KT", 256, 56, 4),
    202: TensorType("Q4_0_R8", 32, 18),
    206: TensorType("Q5_0_R4", 32, 22),
    208: TensorType("Q8_0_R8", 32, 34),
    210: TensorType("Q2_K_R4", 256, 84),
    211: TensorType("Q3_K_R4", 256, 110),
    212: TensorType("Q4_K_R4", 256, 144),
    213: TensorType("Q5_K_R4", 256, 176),
    214: TensorType("Q6_K_R4", 256, 210),
    216: TensorType("IQ2_XXS_R4", 256, 66),
    217: TensorType("IQ2_XS_R4", 256, 74),
    218: TensorType("IQ3_XXS_R4", 256, 98),
    219: TensorType("IQ1_S_R4", 32, 6, 2),
    220: TensorType("IQ4_NL_R4", 32, 18),
    221: TensorType("IQ3_S_R4", 256, 110),
    222: TensorType("IQ2_S_R4", 256, 82),
    223: TensorType("IQ4_XS_R8", 256, 136),
    229: TensorType("IQ1_M_R4", 32, 7, 2),
    230: TensorType("BF16_R16", 1, 2),
    233: TensorType("Q6_0_R4", 32, 26),
    335: TensorType("IQ2_BN_R4", 64, 16, 4),
    337: TensorType("IQ2_K_R4", 256, 76),
    338: TensorType("IQ3_K_R4", 256, 110),
    339: TensorType("IQ4_K_R4", 256, 144),
    340: TensorType("IQ5_K_R4", 256, 176),
    344: TensorType("IQ4_KS_R4", 256, 136, 4),
    352: TensorType("IQ5_KS_R4", 256, 168, 4),
    353: TensorType("MXFP4_R8", 32, 17),
    397: TensorType("Q8_K_R16", 256, 258),
    398: TensorType("Q8_KV_R8", 32, 32, 4),
    399: TensorType("Q8_K_R8", 256, 258),
}
"""Those of ik_llama.cpp. Above 200, rows are interleaved for the CPU."""

_BY_NAME = {kind.name: kind for kind in (*TENSOR_TYPES.values(), *IK_TENSOR_TYPES.values())}
TYPE_NAMES = frozenset(_BY_NAME)
IK_TYPE_NAMES = frozenset(kind.name for kind in IK_TENSOR_TYPES.values())

_CACHE_TYPES = "f32 f16 bf16 q8_0 q8_KV f8_e4m3 q6_0 q5_1 q5_0 q4_1 q4_0 iq4_nl"
CACHE_TYPES = {name: _BY_NAME[name.upper()] for name in _CACHE_TYPES.split()}
"""What a KV cache can be stored as, in one build or another, largest first."""
IK_CACHE_TYPES = tuple(name for name in CACHE_TYPES if name.upper() in IK_TYPE_NAMES)
UNQUANTISED_CACHE_TYPES = tuple(name for name, kind in CACHE_TYPES.items() if not kind.quantised)

FILE_TYPES = {
    0: "F32",
    1: "F16",
    2: "Q4_0",
    3: "Q4_1",
    7: "Q8_0",
    8: "Q5_0",
    9: "Q5_1",
    10: "Q2_K",
    11: "Q3_K_S",
    12: "Q3_K_M",
    13: "Q3_K_L",
    14: "Q4_K_S",
    15: "Q4_K_M",
    16: "Q5_K_S",
    17: "Q5_K_M",
    18: "Q6_K",
    19: "IQ2_XXS",
    20: "IQ2_XS",
    21: "Q2_K_S",
    22: "IQ3_XS",
    23: "IQ3_XXS",
    24: "IQ1_S",
    25: "IQ4_NL",
    26: "IQ3_S",
    27: "IQ3_M",
    28: "IQ2_S",
    29: "IQ2_M",
    30: "IQ4_XS",
    31: "IQ1_M",
    32: "BF16",
    36: "TQ1_0",
    37: "TQ2_0",
    38: "MXFP4_MOE",
    39: "NVFP4",
    40: "Q1_0",
    41: "Q2_0",
    42: "F8_E4M3",
    # ik_llama.cpp's
    135: "Q6_0",
    136: "IQ1_BN",
    137: "IQ2_BN",
    138: "IQ2_K",
    139: "IQ3_K",
    140: "IQ4_K",
    141: "IQ5_K",
    142: "IQ6_K",
    145: "IQ4_KS",
    146: "IQ3_KL",
    147: "IQ2_KS",
    148: "IQ4_KSS",
    149: "Q8_KV",
    150: "IQ5_KS",
    151: "IQ2_KT",
    152: "IQ3_KT",
    153: "IQ4_KT",
    154: "IQ3_KS",
    155: "IQ2_KL",
    156: "IQ1_KT",
    202: "Q4_0_R8",
    207: "Q8_0_R8",
    208: "Q5_0_R4",
    210: "Q2_K_R4",
    211: "Q3_K_R4",
    214: "Q4_K_R4",
    216: "Q5_K_R4",
    218: "Q6_K_R4",
    219: "IQ2_XXS_R4",
    220: "IQ2_XS_R4",
    223: "IQ3_XXS_R4",
    224: "IQ1_S_R4",
    225: "IQ4_NL_R4",
    226: "IQ3_S_R4",
    229: "IQ2_M_R4",
    230: "IQ4_XS_R8",
    231: "IQ1_M_R4",
    232: "BF16_R16",
    335: "Q6_0_R4",
    337: "IQ2_BN_R4",
    338: "IQ2_K_R4",
    339: "IQ3_K_R4",
    340: "IQ4_K_R4",
    341: "IQ5_K_R4",
    345: "IQ4_KS_R4",
    350: "IQ5_KS_R4",
    351: "MXFP4_R8",
    398: "Q8_KV_R8",
    399: "Q8_K_R8",
}
"""`general.file_type`: the recipe that chose each tensor's type."""
