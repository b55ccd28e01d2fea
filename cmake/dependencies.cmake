find_package(Threads REQUIRED)
find_package(fmt 9 REQUIRED)
# What is installed must not need libfmt. The tests' sanitized builds take half the time with it.
if(ROUNDEL_SANITIZE)
  set(roundel_fmt fmt::fmt)
else()
  set(roundel_fmt fmt::fmt-header-only)
endif()
find_package(Boost 1.81 CONFIG REQUIRED COMPONENTS program_options)
find_package(yaml-cpp 0.7 REQUIRED)
if(NOT TARGET yaml-cpp::yaml-cpp)
  add_library(yaml-cpp::yaml-cpp ALIAS yaml-cpp)  # Its name before 0.8.
endif()

find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
add_library(xxhash INTERFACE)
target_include_directories(xxhash SYSTEM INTERFACE ${XXHASH_INCLUDE_DIR})
target_compile_definitions(xxhash INTERFACE XXH_INLINE_ALL)

# Debian can have several MPIs at once, and its plain `mpiexec` is then Open MPI's.
if(NOT MPI_C_COMPILER AND NOT MPI_HOME AND NOT DEFINED ENV{MPI_HOME})
  find_program(ROUNDEL_FIRST_MPIEXEC NAMES mpiexec.mpich mpiexec NAMES_PER_DIR)
  if(ROUNDEL_FIRST_MPIEXEC MATCHES "\\.mpich$")
    set(MPI_EXECUTABLE_SUFFIX .mpich)
  endif()
endif()
find_package(MPI 3.0 REQUIRED COMPONENTS C)
target_compile_definitions(MPI::MPI_C INTERFACE MPICH_SKIP_MPICXX OMPI_SKIP_MPICXX)
