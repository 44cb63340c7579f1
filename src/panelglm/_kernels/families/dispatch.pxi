# The list of likelihoods. A new one needs a file of its own, and a case in each function here.

cpdef enum _Likelihood:
    GLM, NEGBIN, INFLATED, HURDLE, ORDINAL, MULTINOMIAL, BETA, TRUNCATED, NEGBIN1, BETABINOMIAL, TOBIT
    APART  # the two parts of INFLATED, each as if it were alone

include "glm.pxi"
include "rising.pxi"
include "counts.pxi"
include "ordinal.pxi"
include "multinomial.pxi"
include "beta.pxi"
include "negbin1.pxi"
include "betabinomial.pxi"
include "tobit.pxi"


cdef bint is_implemented(const KernelFamily* f) noexcept:
    if f.varying and not f.shaped:
        return False
    if f.likelihood == GLM:
        return f.predictors == 1 + f.shaped and (
            f.variance in (CONSTANT, MU_SQUARED, MU_CUBED) or f.variance in (MU, BERNOULLI) and not f.shaped
        )
    if f.variance != NO_VARIANCE:
        return False
    if f.likelihood == NEGBIN:
        return f.shaped and f.predictors == 2
    if f.likelihood in (INFLATED, HURDLE, APART):
        return f.link == LOG and f.predictors == 2 + f.shaped
    if f.likelihood == ORDINAL:
        return is_distribution(f.link) and f.predictors == 3 + f.shaped and f.levels > 1
    if f.likelihood == MULTINOMIAL:
        return f.link == LOGIT and f.predictors == f.levels - 1 > 0 and not f.shaped
    if f.likelihood == BETA:
        return is_distribution(f.link) and f.shaped and f.predictors == 2
    if f.likelihood == TRUNCATED:
        return f.link == LOG and f.predictors == 1 + f.shaped
    if f.likelihood == NEGBIN1:
        return f.link == LOG and f.shaped and f.predictors == 2
    if f.likelihood == BETABINOMIAL:
        return is_distribution(f.link) and f.shaped and f.predictors == 3
    if f.likelihood == TOBIT:
        return f.link == IDENTITY and f.shaped and f.predictors == 3
    return False


cdef inline Py_ssize_t third_count(const KernelFamily* f) noexcept nogil:
    """The arrays in d3. Only a multinomial has random effects in more than its first predictor."""
    return f.predictors * (pair(f.predictors, 0) if f.likelihood == MULTINOMIAL else 1)


cdef void family_rows(const KernelFamily* f, RowBlock* r, bint expected) noexcept nogil:
    """Fill in the part of the log-likelihood that depends on eta."""
    # The block is passed by value, so that the compiler can keep its pointers in registers.
    if f.likelihood == GLM:
        glm_rows(f, r[0], expected)
    elif f.likelihood == NEGBIN and f.link == LOG:
        negbin_rows(f, r[0], LOG, expected)
    elif f.likelihood == NEGBIN:
        negbin_rows(f, r[0], f.link, expected)
    elif f.likelihood == INFLATED:
        two_part_rows(f, r[0], INFLATED)
    elif f.likelihood in (HURDLE, APART):
        two_part_rows(f, r[0], f.likelihood)
    elif f.likelihood == ORDINAL and f.shaped:
        scaled_ordinal_rows(f, r[0])
    elif f.likelihood == ORDINAL and f.link == LOGIT:
        ordinal_rows(f, r[0], LOGIT)
    elif f.likelihood == ORDINAL:
        ordinal_rows(f, r[0], f.link)
    elif f.likelihood == MULTINOMIAL:
        multinomial_rows(f, r[0])
    elif f.likelihood == BETA:
        beta_rows(f, r[0])
    elif f.likelihood == TRUNCATED:
        truncated_rows(f, r[0])
    elif f.likelihood == NEGBIN1:
        negbin1_rows(f, r[0])
    elif f.likelihood == BETABINOMIAL:
        betabinomial_rows(f, r[0])
    elif f.likelihood == TOBIT:
        tobit_rows(f, r[0])
    else:
        fill(r.value, r.n, NAN)


cdef void add_eta_free_terms(const KernelFamily* f, RowBlock* r) noexcept nogil:
    """Add the terms that eta does not enter, which an integral over eta needs only once."""
    if f.likelihood == GLM and f.shaped:
        add_dispersion_terms(f, r)
    elif f.likelihood in (NEGBIN, INFLATED, HURDLE, APART, TRUNCATED) and f.shaped:
        add_theta_terms(f, r[0])
    elif f.likelihood == ORDINAL and f.link == LOGIT and not f.shaped:
        add_logit_gaps(f, r[0])
    elif f.likelihood == BETA:
        add_precision_terms(f, r)
    elif f.likelihood == BETABINOMIAL:
        add_trial_terms(f, r)
