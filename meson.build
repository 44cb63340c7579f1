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
foreach folder : headers
  cpp_args += '-I' + folder
endforeach
cpp_args += cpp.get_supported_arguments(
  '-ffp-contract=fast', '-fno-math-errno', '-fno-strict-aliasing', '-Wno-psabi',
  '-fno-tree-vectorize', '-fno-tree-loop-distribute-patterns',  # the loops are vectorised by hand
)

if get_option('boundscheck')
  cpp_args += '-D_GLIBCXX_ASSERTIONS'
endif
checked = get_option('boundscheck') ? 'True' : 'False'
cython_args = [
  '-X', 'language_level=3,cdivision=True,wraparound=False,boundscheck=' + checked,
  '-X', 'auto_pickle=False,autotestdict=False',
]

# These flags match what processor.pyx looks for.
modules = {'processor': [], 'core_baseline': []}
if host_machine.cpu_family() == 'x86_64' and cpp.get_argument_syntax() == 'gcc'
  avx2 = ['-mavx2', '-mfma']
  modules += {
    'core_avx2': avx2,
    'core_avx512': avx2 + ['-mavx512f', '-mavx512cd', '-mavx512dq', '-mavx512bw', '-mavx512vl'],
  }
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
