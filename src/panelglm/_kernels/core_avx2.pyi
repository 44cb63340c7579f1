from panelglm._kernels.core_baseline import *  # noqa: F403
