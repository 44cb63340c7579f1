project(
  'panelglm', 'cpp', 'cython',
  meson_version: '>=1.3',
  default_options: ['buildtype=release', 'cpp_std=c++17', 'cython_language=cpp'],
)

py = import('python').find_installation(pure: false)
cpp = meson.get_compiler('cpp')

headers = run_command(
  py, '-c', 'import numpy, pythran; print(numpy.get_include()); print(pythran.get_include())',
  check: true,
).stdout().strip().splitlines()

cpp_args = ['-DNPY_NO_DEPRECATED_API=NPY_1_25_API_VERSION', '-DNPY_TARGET_VERSION=NPY_1_25_API_VERSION']
cpp_args += '-D_USE_MATH_DEFINES'  # M_PI, on Windows
foreach folder : headers
  cpp_args += '-I' + folder
endforeach
cpp_args += cpp.get_supported_arguments(
  '-ffp-contract=fast', '-fno-math-errno', '-fno-strict-aliasing', '-Wno-psabi',
  '-fno-tree-vectorize', '-fno-tree-loop-distribute-patterns',  # the loops are vectorised by hand
)

# Elsewhere xsimd may have no vectors of doubles, and emulates them.
if get_option('emulate') or host_machine.cpu_family() not in ['x86_64', 'aarch64']
  cpp_args += ['-DXSIMD_WITH_EMULATED=1', '-DXSIMD_DEFAULT_ARCH=emulated<128>']
endif

if get_option('boundscheck')
  cpp_args += '-D_GLIBCXX_ASSERTIONS'
endif
checked = get_option('boundscheck') ? 'True' : 'False'
cython_args = [
  '-X', 'language_level=3,cdivision=True,wraparound=False,boundscheck=' + checked,
  '-X', 'auto_pickle=False,autotestdict=False,freethreading_compatible=True',
]

# These flags match what processor.pyx looks for.
modules = {'processor': [], 'core_baseline': []}
wide = host_machine.cpu_family() == 'x86_64' and not get_option('emulate')
avx2 = ['-mavx2', '-mfma']
if cpp.get_id() == 'gcc' and host_machine.system() == 'windows'
  # GCC spills AVX vectors there with aligned moves, onto a stack that it does not align.
  avx2 += '-Wa,-muse-unaligned-vector-move'
  wide = wide and cpp.has_argument(avx2[-1])
endif
avx512 = avx2 + ['-mavx512f', '-mavx512cd', '-mavx512dq', '-mavx512bw', '-mavx512vl']
if cpp.get_argument_syntax() == 'msvc'
  avx2 = ['/arch:AVX2']
  avx512 = ['/arch:AVX512']
  cpp_args += '/bigobj'
endif
if wide
  modules += {'processor': ['-DWIDE_BUILDS'], 'core_avx2': avx2, 'core_avx512': avx512}
endif

foreach name, flags : modules
  py.extension_module(
    name, 'src/panelglm/_kernels' / name + '.pyx',
    include_directories: 'src/panelglm/_kernels',
    cpp_args: cpp_args + flags,
    cython_args: cython_args,
    subdir: 'panelglm/_kernels',
    install: true,
  )
endforeach

install_subdir('src/panelglm', install_dir: py.get_install_dir())
