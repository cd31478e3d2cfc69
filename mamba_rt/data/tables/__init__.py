"""Tables of numbers, for forecasting, regression and classification. They need pyarrow.

`cells` reads a file's columns, `numbers` and `times` interpret them, and `rows` puts them in order, one row for each
of the `steps`. `scaling` measures the training part, and `windows` cuts what the model sees.
"""

from mamba_rt.utils.resources import import_extra

import_extra("pyarrow", "tables", "reading a table")
