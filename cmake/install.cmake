include(CMakePackageConfigHelpers)

set(roundel_cmake_dir ${CMAKE_INSTALL_LIBDIR}/cmake/roundel)
if(SKBUILD)
  set(roundel_namelink NAMELINK_SKIP)  # A wheel cannot hold symbolic links.
endif()

install(TARGETS roundel EXPORT roundel LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}
        ${roundel_namelink})
install(TARGETS roundelrun roundel-shim roundel-bench)
install(DIRECTORY include/roundel TYPE INCLUDE)
install(EXPORT roundel FILE roundel-config.cmake NAMESPACE roundel::
        DESTINATION ${roundel_cmake_dir})
write_basic_package_version_file(roundel-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/roundel-config-version.cmake DESTINATION ${roundel_cmake_dir})
