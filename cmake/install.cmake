# The library and its headers, with a CMake package and a pkg-config file. All are relocatable.
include(CMakePackageConfigHelpers)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/tremula)

install(TARGETS tremula EXPORT tremula)
install(DIRECTORY include/tremula TYPE INCLUDE)
install(EXPORT tremula NAMESPACE tremula:: FILE tremula-config.cmake DESTINATION ${package_folder})
write_basic_package_version_file(tremula-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/tremula-config-version.cmake DESTINATION ${package_folder})

file(RELATIVE_PATH headers_from_library ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
file(CONFIGURE OUTPUT tremula.pc @ONLY CONTENT [[
Name: tremula
Description: A whole-graph compiler and runtime for neural networks
Version: @PROJECT_VERSION@
Cflags: -I${pcfiledir}/../@headers_from_library@
Libs: -L${pcfiledir}/.. -ltremula
]])
install(FILES ${PROJECT_BINARY_DIR}/tremula.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
