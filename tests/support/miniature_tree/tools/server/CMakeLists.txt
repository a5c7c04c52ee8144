set(TARGET llama-server)
add_executable(${TARGET} main.c http.c slots.c)
target_compile_options(${TARGET} PRIVATE -O0)
target_link_libraries(${TARGET} PRIVATE llama-common -pthread)

# The web UI is fetched while compiling, from the folder in UI_BUCKET. With none, it is at hand.
add_custom_target(llama-ui
    COMMAND ${CMAKE_COMMAND} -DWANTED=${LLAMA_USE_PREBUILT_UI} -DVERSION=${LLAMA_BUILD_NUMBER}
            -P ${CMAKE_CURRENT_SOURCE_DIR}/ui.cmake
    BYPRODUCTS ui.h
    COMMENT "Providing the web UI"
    VERBATIM
)
add_dependencies(${TARGET} llama-ui)
target_include_directories(${TARGET} PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
