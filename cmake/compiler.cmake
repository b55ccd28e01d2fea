set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# A fused multiply-add rounds differently, and not every processor of a job need have one.
add_compile_options(-Wall -Wextra -ffp-contract=off)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  add_compile_options(-Wno-restrict)  # It misfires on "text" + std::string.
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_UNITY_BUILD)
  add_compile_options(-Wno-subobject-linkage)  # It takes an included source for a header.
endif()
if(ROUNDEL_WERROR)
  add_compile_options(-Werror)
endif()
if(ROUNDEL_SANITIZE)
  add_compile_options(-fsanitize=${ROUNDEL_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${ROUNDEL_SANITIZE})
endif()

# Installed binaries find libroundel beside them, and other libraries where they were at build time.
file(RELATIVE_PATH roundel_bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set(CMAKE_INSTALL_RPATH "$ORIGIN/${roundel_bin_to_lib}")
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON CACHE BOOL "Off for binaries that go to other machines")
