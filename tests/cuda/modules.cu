// Loading code: modules, libraries and the linker, from every kind of image, good and bad. The code is
// images/sample.cu.

#include <sys/mman.h>

#include "support/gpu.h"

constexpr int N = 40;

static void expect_scale_works(CUfunction scale) {
  int *out = on_device(N), count = N, offset = 100, factors[] = {2, 3, 5, 7};
  void *parameters[] = {&out, &count, &offset};
  OK(D(cuLaunchKernel)(scale, 2, 1, 1, 32, 1, 1, 0, 0, parameters, nullptr));
  HOLDS(out, N, i * factors[i % 4] + 100);
}

static CUfunction function(CUmodule module, const char *name) {
  CUfunction found;
  MUST(D(cuModuleGetFunction)(&found, module, name));
  return found;
}

static CUmodule load(const std::string &image) {
  CUmodule module;
  MUST(D(cuModuleLoadData)(&module, image.c_str()));
  return module;
}

static void launch_count(CUfunction count, int step) {
  void *parameters[] = {&step};
  OK(D(cuLaunchKernel)(count, 1, 1, 1, 1, 1, 1, 0, 0, parameters, nullptr));
}

// From memory that is overwritten straight after the call, and from the file.
static void expect_image_works(const char *name) {
  start_driver();
  std::string image = built_file(name);
  CUmodule module = load(image);
  memset(image.data(), 0, image.size());
  expect_scale_works(function(module, "scale"));
  OK(D(cuModuleUnload)(module));
  expect_scale_works(function(GET(CUmodule, D(cuModuleLoad)(&out, built_path(name).c_str())), "scale"));
}

CASE(ptx_and_fatbin) {
  expect_image_works("sample.ptx");
  expect_image_works("sample.fatbin");
  expect_scale_works(
      function(GET(CUmodule, D(cuModuleLoadFatBinary)(&out, built_file("sample.fatbin").data())), "scale"));
}

// It is built with line information, which keeps its PTX. The simulator runs that, and a GPU the machine code.
CASE(cubin) { expect_image_works("sample.cubin"); }

CASE(each_load_has_its_own_globals) {
  start_driver();
  std::string image = built_file("sample.fatbin");
  CUmodule first = load(image), second = load(image);
  size_t size = 0;
  auto counter = [&](CUmodule module) {
    return (int *)GET(CUdeviceptr, D(cuModuleGetGlobal)(&out, &size, module, "counter"));
  };
  launch_count(function(first, "count"), 10);
  EQ(value_at(counter(first)), 17);
  EQ(value_at(counter(second)), 7);
  EQ(size, sizeof(int));
  OK(D(cuMemsetD32)(address(counter(second)), 100, 1));
  launch_count(function(second, "count"), 1);
  // Unloading waits for this launch.
  launch_count(function(first, "count"), 1);
  OK(D(cuModuleUnload)(first));
  EQ(value_at(counter(second)), 101);
  EQ(value_at(counter(load(image))), 7);
  OK(D(cuModuleGetGlobal)(nullptr, &size, second, "factors"));
  EQ(size, 16);
  CUdeviceptr pointer;
  CUfunction missing;
  FAILS(D(cuModuleGetGlobal)(&pointer, &size, second, "absent"), CUDA_ERROR_NOT_FOUND);
  FAILS(D(cuModuleGetFunction)(&missing, second, "absent"), CUDA_ERROR_NOT_FOUND);
  FAILS(D(cuModuleGetFunction)(&missing, second, nullptr), CUDA_ERROR_INVALID_VALUE);
  FAILS(D(cuModuleGetFunction)(&missing, nullptr, "count"), CUDA_ERROR_INVALID_HANDLE);
}

CASE(functions_describe_themselves) {
  start_driver();
  CUmodule module = load(built_file("sample.fatbin"));
  CUfunction mixed = function(module, "mixed"), all[3] = {};
  EQ(function(module, "mixed"), mixed);
  SAME_TEXT(GET(const char *, D(cuFuncGetName)(&out, mixed)), "mixed");
  EQ(GET(CUmodule, D(cuFuncGetModule)(&out, mixed)), module);
  size_t size, offset, sizes[] = {1, 8, 2, 8};
  EACH(4, GET(size_t, D(cuFuncGetParamInfo)(mixed, i, &out, &size)), 8 * i);
  EACH(4, GET(size_t, D(cuFuncGetParamInfo)(mixed, i, &offset, &out)), sizes[i]);
  FAILS(D(cuFuncGetParamInfo)(mixed, 4, &offset, &size), CUDA_ERROR_INVALID_VALUE);
  EQ(GET(int, D(cuFuncGetAttribute)(&out, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, mixed)), 1024);
  EQ(GET(int, D(cuFuncGetAttribute)(&out, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, mixed)), 0);
  FAILS(D(cuFuncSetAttribute)(mixed, CU_FUNC_ATTRIBUTE_NUM_REGS, 8), CUDA_ERROR_INVALID_VALUE);
  EQ(GET(unsigned, D(cuModuleGetFunctionCount)(&out, module)), 3);
  MUST(D(cuModuleEnumerateFunctions)(all, 3, module));
  int found = 0;
  for (CUfunction each : all) {
    OK(D(cuFuncLoad)(each));
    EQ(GET(CUfunctionLoadingState, D(cuFuncIsLoaded)(&out, each)), CU_FUNCTION_LOADING_STATE_LOADED);
    const char *name = GET(const char *, D(cuFuncGetName)(&out, each));
    if (name && !strcmp(name, "scale")) found++, expect_scale_works(each);
  }
  EQ(found, 1);
}

CASE(libraries) {
  MUST(D(cuInit)(0));
  std::string image = built_file("sample.fatbin");
  // As cuBLASLt does it: with no context, and with an option that has no array of values.
  CUlibraryOption preserved = CU_LIBRARY_BINARY_IS_PRESERVED;
  CUlibrary library;
  MUST(D(cuLibraryLoadData)(&library, image.data(), nullptr, nullptr, 0, &preserved, nullptr, 1));
  auto kernel = [&](const char *name) { return GET(CUkernel, D(cuLibraryGetKernel)(&out, library, name)); };
  CUkernel scale = kernel("scale"), all[3] = {};
  SAME_TEXT(GET(const char *, D(cuKernelGetName)(&out, scale)), "scale");
  start_driver();
  expect_scale_works((CUfunction)scale);
  expect_scale_works(GET(CUfunction, D(cuKernelGetFunction)(&out, scale)));
  expect_scale_works(function(GET(CUmodule, D(cuLibraryGetModule)(&out, library)), "scale"));
  EQ(GET(CUlibrary, D(cuKernelGetLibrary)(&out, scale)), library);
  EQ(GET(unsigned, D(cuLibraryGetKernelCount)(&out, library)), 3);
  OK(D(cuLibraryEnumerateKernels)(all, 3, library));
  TRUE(all[0] == scale || all[1] == scale || all[2] == scale);
  size_t size;
  EQ(GET(size_t, D(cuKernelGetParamInfo)(scale, 2, &out, &size)), 12);
  constexpr auto DYNAMIC = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
  OK(D(cuKernelSetAttribute)(DYNAMIC, 60000, scale, 0));
  EQ(GET(int, D(cuKernelGetAttribute)(&out, DYNAMIC, scale, 0)), 60000);
  EQ(GET(int, D(cuFuncGetAttribute)(&out, DYNAMIC, GET(CUfunction, D(cuKernelGetFunction)(&out, scale)))), 60000);
  FAILS(D(cuLibraryGetKernel)(all, library, "absent"), CUDA_ERROR_NOT_FOUND);

  // Each context has its own copy of the library's variables.
  auto counter = [&] {
    return value_at((int *)GET(CUdeviceptr, D(cuLibraryGetGlobal)(&out, &size, library, "counter")));
  };
  launch_count((CUfunction)kernel("count"), 10);
  auto other = GET(CUcontext, D(cuCtxCreate)(&out, nullptr, 0, 0));
  launch_count((CUfunction)kernel("count"), 1);
  EQ(counter(), 8);
  OK(D(cuCtxDestroy)(other));
  EQ(counter(), 17);
  OK(D(cuLibraryUnload)(library));

  MUST(D(cuLibraryLoadFromFile)(&library, built_path("sample.ptx").c_str(), nullptr, nullptr, 0, nullptr, nullptr, 0));
  expect_scale_works((CUfunction)kernel("scale"));
}

#define PTX_HEADER ".version 8.0\n.target sm_75\n.address_size 64\n"

static const char CALLER[] = PTX_HEADER R"(
.extern .func (.param .b32 result) triple (.param .b32 value);
.visible .entry store_triple(.param .u64 out) {
  .reg .b32 %r;
  .reg .b64 %address;
  ld.param.u64 %address, [out];
  cvta.to.global.u64 %address, %address;
  mov.u32 %r, 14;
  {
    .param .b32 argument;
    .param .b32 answer;
    st.param.b32 [argument], %r;
    call.uni (answer), triple, (argument);
    ld.param.b32 %r, [answer];
  }
  st.global.u32 [%address], %r;
  ret;
})";

static const char CALLEE[] = PTX_HEADER R"(
.visible .func (.param .b32 result) triple (.param .b32 value) {
  .reg .b32 %r;
  ld.param.b32 %r, [value];
  mul.lo.s32 %r, %r, 3;
  st.param.b32 [result], %r;
  ret;
})";

static const char BROKEN[] = PTX_HEADER ".visible .entry broken() {\n  frobnicate.u32 1 2 {;\n";

// JIT options with a log of errors.
struct Log {
  char text[2048] = "";
  CUjit_option options[3] = {CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES, CU_JIT_OPTIMIZATION_LEVEL};
  void *values[3] = {text, (void *)sizeof text, (void *)2};
};

CASE(linker) {
  start_driver();
  auto add_ptx = [](CUlinkState linker, const char *text) {
    return D(cuLinkAddData)(linker, CU_JIT_INPUT_PTX, (void *)text, strlen(text) + 1, "part.ptx", 0, nullptr, nullptr);
  };
  CUlinkState linker;
  void *image;
  size_t size;
  MUST(D(cuLinkCreate)(0, nullptr, nullptr, &linker));
  OK(add_ptx(linker, CALLER));
  OK(add_ptx(linker, CALLEE));
  OK(D(cuLinkAddFile)(linker, CU_JIT_INPUT_PTX, built_path("sample.ptx").c_str(), 0, nullptr, nullptr));
  MUST(D(cuLinkComplete)(linker, &image, &size));
  std::string copy((char *)image, size);
  OK(D(cuLinkDestroy)(linker));
  CUmodule module = load(copy);
  int *out = on_device();
  void *parameters[] = {&out};
  OK(D(cuLaunchKernel)(function(module, "store_triple"), 1, 1, 1, 1, 1, 1, 0, 0, parameters, nullptr));
  EQ(value_at(out), 42);
  expect_scale_works(function(module, "scale"));

  // The log that was given at creation is written by later calls.
  Log log;
  MUST(D(cuLinkCreate)(3, log.options, log.values, &linker));
  FAILS(D(cuLinkAddFile)(linker, CU_JIT_INPUT_PTX, "/nonexistent.ptx", 0, nullptr, nullptr), CUDA_ERROR_FILE_NOT_FOUND);
  OK(add_ptx(linker, CALLER));
  TRUE(D(cuLinkComplete)(linker, &image, &size) != CUDA_SUCCESS);
  TRUE(strstr(log.text, "triple"));
  OK(D(cuLinkDestroy)(linker));
}

CASE(jit_logs) {
  start_driver();
  CUmodule module;
  Log good, bad, tight;
  OK(D(cuModuleLoadDataEx)(&module, built_file("sample.ptx").c_str(), 3, good.options, good.values));
  SAME_TEXT(good.text, "");
  expect_scale_works(function(module, "scale"));
  FAILS(D(cuModuleLoadDataEx)(&module, BROKEN, 3, bad.options, bad.values), CUDA_ERROR_INVALID_PTX);
  TRUE(strlen(bad.text) > 10);
  // The size becomes the number of bytes written.
  TRUE((size_t)bad.values[1] >= strlen(bad.text) && (size_t)bad.values[1] <= strlen(bad.text) + 1);
  memset(tight.text, '?', 16);
  tight.values[1] = (void *)8;
  FAILS(D(cuModuleLoadDataEx)(&module, BROKEN, 3, tight.options, tight.values), CUDA_ERROR_INVALID_PTX);
  TRUE(tight.text[0] != '?' && tight.text[8] == '?');
}

static std::string future_ptx() {
  std::string text = built_file("sample.ptx");
  size_t at = text.find(".version");
  return text.replace(at, text.find('\n', at) - at, ".version 99.9");
}

CASE(bad_images) {
  start_driver();
  CUmodule module;
  FAILS(D(cuModuleLoadData)(&module, future_ptx().c_str()), CUDA_ERROR_UNSUPPORTED_PTX_VERSION);
  FAILS(D(cuModuleLoadData)(&module, built_file("foreign.cubin").data()), CUDA_ERROR_NO_BINARY_FOR_GPU);
  FAILS(D(cuModuleLoadData)(&module, BROKEN), CUDA_ERROR_INVALID_PTX);
  FAILS(D(cuModuleLoadData)(&module, "This is no code at all."), CUDA_ERROR_INVALID_IMAGE);
  FAILS(D(cuModuleLoadData)(&module, nullptr), CUDA_ERROR_INVALID_VALUE);
  FAILS(D(cuModuleLoad)(&module, "/nonexistent.cubin"), CUDA_ERROR_FILE_NOT_FOUND);
  expect_scale_works(function(load(built_file("sample.ptx")), "scale"));
}

CASE(unusable_code_is_explained, "outboard") {
  start_driver();
  auto complaint = [](const std::string &image) {
    CUmodule module;
    Capture errors(STDERR_FILENO);
    TRUE(D(cuModuleLoadData)(&module, image.c_str()) != CUDA_SUCCESS);
    return errors.finish();
  };
  int major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  std::string own = "sm_" + std::to_string(major * 10 + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR));
  std::string said = complaint(built_file("foreign.cubin"));
  EQ(count_of(said, "\n"), 1);
  TRUE(count_of(said, major >= 8 ? "sm_75" : "sm_90") && count_of(said, own.c_str()));
  int version = GET(int, D(cuDriverGetVersion)(&out));
  std::string driver = std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
  said = complaint(future_ptx());
  EQ(count_of(said, "\n"), 1);
  TRUE(count_of(said, "99.9") && count_of(said, driver.c_str()));
}

// NVIDIA's driver trusts the sizes in an image, and may crash on these.
CASE(damaged_images_are_errors, "outboard") {
  start_driver();
  constexpr size_t ROOM = MiB;
  char *pages = (char *)mmap(nullptr, 2 * ROOM, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  mprotect(pages + ROOM, ROOM, PROT_NONE);
  // The image ends where readable memory ends.
  auto refused = [&](const std::string &image) {
    CUmodule module;
    return D(cuModuleLoadData)(&module, memcpy(pages + ROOM - image.size(), image.data(), image.size())) !=
           CUDA_SUCCESS;
  };
  for (const char *name : {"sample.fatbin", "sample.cubin"}) {
    std::string image = built_file(name);
    for (size_t kept : {8ul, 24ul, 104ul, image.size() / 16 * 8}) TRUE(refused(image.substr(0, kept)));
    // The fatbin's size and first entry; the cubin's places of its tables.
    for (int at : {8, 24, 32, 40})
      if ((at < 32) == (name[7] == 'f')) TRUE(refused(std::string(image).replace(at, 8, 8, '\x7f')));
  }
  expect_scale_works(function(load(built_file("sample.ptx")), "scale"));
}
