"""The colours of every figure, which are distinguishable with colour-vision deficiency."""

SERIES_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
TEXT_COLOR = "#333333"
