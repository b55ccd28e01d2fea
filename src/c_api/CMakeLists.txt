add_library(roundel SHARED c_api.cpp lifecycle.cpp)
add_library(roundel::roundel ALIAS roundel)
target_compile_definitions(roundel PRIVATE ROUNDEL_VERSION="${PROJECT_VERSION}")
target_compile_features(roundel INTERFACE cxx_std_20)
target_include_directories(roundel INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                           $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(roundel PRIVATE roundel_engine roundel_mpi roundel_sparse)
# nodelete: exit and fork handlers point into the library, so it must never be unloaded.
target_link_options(roundel PRIVATE LINKER:--no-undefined LINKER:-z,nodelete
                    LINKER:-Bsymbolic-functions
                    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(roundel PROPERTIES SOVERSION 1
                      LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
