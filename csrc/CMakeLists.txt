find_package(Threads REQUIRED)

add_library(shoal_objects OBJECT
  collectives/bypass.cpp
  collectives/evaluator.cpp
  collectives/executor.cpp
  collectives/gpu_path.cpp
  collectives/group.cpp
  collectives/handover.cpp
  collectives/ledger.cpp
  collectives/native_sum.cpp
  collectives/nccl.cpp
  collectives/plans.cpp
  collectives/runner.cpp
  collectives/store.cpp
  kernels/kernels.cpp
  kernels/queue.cpp
  transport/channels.cpp
  transport/courier.cpp
  transport/cuda_ipc.cpp
  transport/emulated.cpp
  transport/heartbeat.cpp
  transport/mpi.cpp
  transport/mpi_library.cpp
  transport/network.cpp
  transport/region.cpp
  transport/shared_file.cpp
  transport/shared_memory.cpp
  transport/signature.cpp
  transport/virtual_network.cpp)
target_include_directories(shoal_objects PUBLIC .)
target_compile_options(shoal_objects PRIVATE -fno-semantic-interposition)
target_link_libraries(shoal_objects PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

# Shared, because the Python module and the TensorFlow ops must see the same groups.
add_library(shoal_core SHARED)
target_include_directories(shoal_core PUBLIC .)
target_link_libraries(shoal_core PRIVATE shoal_objects shoal_gpu)

# Without contraction into fused multiply-adds, every instruction set gives the same bits.
function(add_loops name)
  add_library(loops_${name} OBJECT kernels/loops.cpp)
  target_include_directories(loops_${name} PRIVATE .)
  target_compile_definitions(loops_${name} PRIVATE
    SHOAL_TABLE=kernels_${name} SHOAL_INSTRUCTION_SET="${name}")
  target_compile_options(loops_${name} PRIVATE -ffp-contract=off -fno-trapping-math ${ARGN})
  target_sources(shoal_objects INTERFACE $<TARGET_OBJECTS:loops_${name}>)
endfunction()

add_loops(portable)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  add_loops(avx2 -mavx2 -mf16c)
  add_loops(avx512 -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
endif()

add_subdirectory(cuda)
if(SHOAL_TESTS)
  add_subdirectory(tests)
endif()

set(tensorflow_version "none")
if(SHOAL_PYTHON)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
endif()

if(SHOAL_PYTHON AND SHOAL_TENSORFLOW)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
      "import os, tensorflow as tf; print(tf.__version__, os.path.dirname(tf.__file__), *tf.sysconfig.get_compile_flags(), sep=';', end='')"
    OUTPUT_VARIABLE tensorflow_flags ERROR_VARIABLE tensorflow_error RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "Shoal's build needs TensorFlow:\n${tensorflow_error}")
  endif()
  list(POP_FRONT tensorflow_flags tensorflow_version tensorflow_root)
  list(FILTER tensorflow_flags INCLUDE REGEX "^-D")

  add_library(shoal_updates OBJECT updates/loops.cpp)
  target_include_directories(shoal_updates PRIVATE .)
  target_compile_options(shoal_updates PRIVATE -ffp-contract=off -fno-trapping-math -fno-math-errno)

  add_library(shoal_tensorflow MODULE
    tensorflow/ops.cpp tensorflow/session_order.cpp tensorflow/update.cpp tensorflow/xla.cpp)
  # Parsing TensorFlow's headers is most of the build, so do it once. NDEBUG changes their layouts.
  set_target_properties(shoal_tensorflow PROPERTIES UNITY_BUILD ON CXX_VISIBILITY_PRESET hidden)
  target_compile_options(shoal_tensorflow PRIVATE ${tensorflow_flags} -DNDEBUG -O2)
  target_include_directories(shoal_tensorflow SYSTEM PRIVATE
    ${tensorflow_root}/include
    ${tensorflow_root}/include/external/farmhash_archive/src
    ${tensorflow_root}/include/external/highwayhash
    ${tensorflow_root}/include/external/llvm-project/llvm/include
    ${tensorflow_root}/include/external/llvm-project/mlir/include)
  # Importing TensorFlow loads both libraries, so the installed module needs no path to them.
  target_link_libraries(shoal_tensorflow PRIVATE shoal_core shoal_updates
    ${tensorflow_root}/libtensorflow_framework.so.2 ${tensorflow_root}/libtensorflow_cc.so.2)
  install(TARGETS shoal_tensorflow LIBRARY DESTINATION shoal)
endif()

if(SHOAL_PYTHON)
  pybind11_add_module(_native NO_EXTRAS
    python/arrays.cpp python/dlpack.cpp python/kernels.cpp python/module.cpp
    python/bypass.cpp python/emulation.cpp python/network.cpp)
  set_target_properties(_native PROPERTIES UNITY_BUILD ON)
  target_compile_definitions(_native PRIVATE SHOAL_TENSORFLOW_VERSION="${tensorflow_version}")
  target_link_libraries(_native PRIVATE shoal_core)
  install(TARGETS shoal_core _native LIBRARY DESTINATION shoal)
endif()
