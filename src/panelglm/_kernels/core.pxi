# The kernels, in the order they build on one another. Each core_*.pyx compiles all of them for one
# instruction set, as a module of its own, so that the linker never mixes their inline functions.

import numpy as np

cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from cpython.pyport cimport PY_SSIZE_T_MAX
from libc.limits cimport INT_MAX
from libc.math cimport INFINITY, M_PI, NAN, cos, exp, fabs, frexp, isfinite, log, sin, sqrt
from libc.string cimport memcmp, memcpy, memset
from libcpp.algorithm cimport lower_bound, nth_element, sort
from libcpp.vector cimport vector

cnp.import_array()

include "simd/vecmath.pxi"
include "simd/products.pxi"
include "simd/small.pxi"
include "simd/blas.pxi"
include "simd/memory.pxi"
include "solver/objective.pxi"
include "families/links.pxi"
include "families/block.pxi"
include "families/dispatch.pxi"
include "families/information.pxi"
include "families/arrays.pxi"
include "solver/dense.pxi"
include "solver/newton.pxi"
include "solver/jeffreys.pxi"
include "effects/columns.pxi"
include "effects/source.pxi"
include "effects/sum.pxi"
include "effects/pooled.pxi"
include "effects/coded.pxi"
include "effects/candidates.pxi"
include "effects/scores.pxi"
include "effects/responses.pxi"
include "effects/correlated.pxi"
include "effects/bundles.pxi"
include "effects/modes.pxi"
include "effects/grouped.pxi"
include "effects/linear.pxi"
include "effects/conditional_logit.pxi"
include "effects/conditional_multinomial.pxi"
include "effects/sparse.pxi"
include "effects/levels.pxi"
include "effects/nested.pxi"
include "effects/loadings.pxi"
include "effects/joint.pxi"
include "effects/crossed.pxi"
include "solver/posterior.pxi"
include "absorbed/factors.pxi"
include "absorbed/pruning.pxi"
include "absorbed/conditional.pxi"
include "absorbed/stretch.pxi"
include "absorbed/spells.pxi"
include "absorbed/sweep.pxi"
include "absorbed/laplacian.pxi"
include "absorbed/reduced.pxi"
include "absorbed/rank.pxi"
include "absorbed/codes.pxi"
