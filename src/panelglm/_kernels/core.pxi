# The kernels, in the order they build on one another. Each core_*.pyx compiles all of them for one
# instruction set, as a module of its own, so that the linker never mixes their inline functions.

import numpy as np

cimport numpy as cnp
from cpython.exc cimport PyErr_CheckSignals
from cpython.pyport cimport PY_SSIZE_T_MAX
from libc.limits cimport INT_MAX
from libc.math cimport INFINITY, M_PI, NAN, cos, exp, fabs, isfinite, log, sin, sqrt
from libc.string cimport memcmp, memcpy, memset
from libcpp.algorithm cimport lower_bound, nth_element, sort
from libcpp.vector cimport vector

cnp.import_array()

include "vecmath.pxi"
include "links.pxi"
include "families.pxi"
include "products.pxi"
include "memory.pxi"
include "source.pxi"
include "objective.pxi"
include "pooled.pxi"
include "arrays.pxi"
include "bundles.pxi"
include "small.pxi"
include "modes.pxi"
include "grouped.pxi"
include "linear.pxi"
include "conditional.pxi"
include "lattice.pxi"
include "sparse.pxi"
include "newton.pxi"
include "posterior.pxi"
