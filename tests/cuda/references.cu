// What CUDA 12 took out of the language, and the driver still has: texture and surface references, and launches that
// are set up step by step.

#include "support/gpu.h"

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

constexpr int N = 128, WIDTH = 16;

// `line` and `plane` read a texture at each thread's place, `paint` writes the thread's number to a surface, and
// `number` stores `first + scale * thread + 1000 * block`.
static const char CODE[] = R"(
.version 7.0
.target sm_75
.address_size 64
.global .texref picture;
.global .surfref canvas;
.func put(.reg .u64 out, .reg .b32 value) {
  .reg .u32 i, block, size; .reg .u64 at;
  mov.u32 i, %tid.x; mov.u32 block, %ctaid.x; mov.u32 size, %ntid.x; mad.lo.u32 i, block, size, i;
  mad.wide.u32 at, i, 4, out; st.u32 [at], value; ret;
}
.visible .entry line(.param .u64 out) {
  .reg .s32 i, a, b, c, d; .reg .u64 p;
  ld.param.u64 p, [out]; mov.u32 i, %tid.x;
  tex.1d.v4.s32.s32 {a, b, c, d}, [picture, {i}];
  call put, (p, a); ret;
}
.visible .entry plane(.param .u64 out) {
  .reg .s32 i, a, b, c, d; .reg .f32 x, y; .reg .u64 p;
  ld.param.u64 p, [out]; mov.u32 i, %tid.x;
  rem.s32 a, i, 32; div.s32 b, i, 32; cvt.rn.f32.s32 x, a; cvt.rn.f32.s32 y, b;
  tex.2d.v4.s32.f32 {a, b, c, d}, [picture, {x, y}];
  call put, (p, a); ret;
}
.visible .entry paint(.param .u64 out) {
  .reg .b32 i, x, y;
  mov.u32 i, %tid.x; rem.s32 x, i, 16; div.s32 y, i, 16; shl.b32 x, x, 2;
  sust.b.2d.b32.trap [canvas, {x, y}], {i}; ret;
}
.visible .entry number(.param .u64 out, .param .s32 first, .param .f32 scale) {
  .reg .s32 i, a, b; .reg .f32 s; .reg .u64 p;
  ld.param.u64 p, [out]; ld.param.s32 a, [first]; ld.param.f32 s, [scale];
  cvt.rzi.s32.f32 b, s; mov.u32 i, %tid.x; mad.lo.s32 a, i, b, a; mov.u32 i, %ctaid.x; mad.lo.s32 a, i, 1000, a;
  call put, (p, a); ret;
})";

static CUmodule module;

static CUtexref start() {
  start_driver();
  MUST(D(cuModuleLoadData)(&module, CODE));
  CUtexref texture;
  MUST(D(cuModuleGetTexRef)(&texture, module, "picture"));
  OK(D(cuTexRefSetFormat)(texture, CU_AD_FORMAT_SIGNED_INT32, 1));
  OK(D(cuTexRefSetFlags)(texture, CU_TRSF_READ_AS_INTEGER));
  return texture;
}

static CUfunction function(const char *name) { return GET(CUfunction, D(cuModuleGetFunction)(&out, module, name)); }

static int *run(const char *name, int *out = on_device(N), CUstream stream = 0) {
  void *parameters[] = {&out};
  OK(D(cuLaunchKernel)(function(name), 1, 1, 1, N, 1, 1, 0, stream, parameters, nullptr));
  return out;
}

static CUarray new_array(unsigned flags = 0) {
  CUDA_ARRAY3D_DESCRIPTOR shape = {WIDTH, N / WIDTH, 0, CU_AD_FORMAT_SIGNED_INT32, 1, flags};
  return GET(CUarray, D(cuArray3DCreate)(&out, &shape));
}

CASE(linear_memory) {
  CUtexref texture = start();
  int *source = on_device(4 * N), *host = pinned(N), *first = on_device(N), *second = on_device(N);
  fill(source, 4 * N, 100);
  EQ(GET(size_t, D(cuTexRefSetAddress)(&out, texture, address(source), N * 4)), 0);
  EQ(GET(CUdeviceptr, D(cuTexRefGetAddress)(&out, texture)), address(source));
  // A launch keeps the memory that was bound when it was made, however much work is ahead of it.
  cudaStream_t stream = new_stream();
  for (int launch = 0; launch < 700; launch++) add(source, 1, 0, stream);
  run("line", first, stream);
  size_t skipped = GET(size_t, D(cuTexRefSetAddress)(&out, texture, address(source + N + 3), N * 4));
  run("line", second, stream);
  HOLDS(first, N, 100 + i);
  EQ(skipped, 12);
  HOLDS(second, N, 100 + N + i);

  for (int i = 0; i < N; i++) host[i] = -i;
  OK(D(cuTexRefSetAddress)(nullptr, texture, address(host), N * 4));
  HOLDS(run("line"), N, -i);
}

CASE(arrays_and_pitched_memory) {
  CUtexref texture = start();
  int *source = on_device(N);
  fill(source, N, 1);
  CUarray array = new_array();
  OK(cudaMemcpy2DToArray((cudaArray_t)array, 0, 0, source, WIDTH * 4, WIDTH * 4, N / WIDTH, cudaMemcpyDeviceToDevice));
  OK(D(cuTexRefSetArray)(texture, array, CU_TRSA_OVERRIDE_FORMAT));
  EQ(GET(CUarray, D(cuTexRefGetArray)(&out, texture)), array);
  // Half of the threads read beyond the right edge.
  for (CUaddress_mode mode : {CU_TR_ADDRESS_MODE_CLAMP, CU_TR_ADDRESS_MODE_BORDER, CU_TR_ADDRESS_MODE_CLAMP}) {
    OK(D(cuTexRefSetAddressMode)(texture, 0, mode));
    int clamps = mode == CU_TR_ADDRESS_MODE_CLAMP;
    HOLDS(run("plane"), N, i % 32 < WIDTH ? 1 + i / 32 * WIDTH + i % 32 : clamps * (i / 32 + 1) * WIDTH);
  }
  CUDA_ARRAY_DESCRIPTOR shape = {32, N / 32, CU_AD_FORMAT_SIGNED_INT32, 1};
  OK(D(cuTexRefSetAddress2D)(texture, &shape, address(source), 32 * 4));
  HOLDS(run("plane"), N, 1 + i);
  FAILS(D(cuTexRefSetAddress2D)(texture, &shape, address(source + 1), 32 * 4), CUDA_ERROR_INVALID_VALUE);
}

CASE(surface) {
  start();
  CUsurfref surface = GET(CUsurfref, D(cuModuleGetSurfRef)(&out, module, "canvas"));
  CUarray array = new_array(CUDA_ARRAY3D_SURFACE_LDST);
  FAILS(D(cuSurfRefSetArray)(surface, new_array(), 0), CUDA_ERROR_INVALID_VALUE);
  OK(D(cuSurfRefSetArray)(surface, array, 0));
  EQ(GET(CUarray, D(cuSurfRefGetArray)(&out, surface)), array);
  int *seen = run("paint");
  OK(cudaMemcpy2DFromArray(seen, WIDTH * 4, (cudaArray_t)array, 0, 0, WIDTH * 4, N / WIDTH, cudaMemcpyDeviceToDevice));
  HOLDS(seen, N, i);
}

CASE(settings_are_read_back) {
  CUtexref texture = start(), absent;
  EQ(GET(CUtexref, D(cuModuleGetTexRef)(&out, module, "picture")), texture);
  FAILS(D(cuModuleGetTexRef)(&absent, module, "absent"), CUDA_ERROR_NOT_FOUND);
  float colour[] = {1, 2, 3, 4}, found[4] = {}, most = 0;
  OK(D(cuTexRefSetBorderColor)(texture, colour));
  OK(D(cuTexRefGetBorderColor)(found, texture));
  EACH(4, found[i], colour[i]);
  OK(D(cuTexRefSetFilterMode)(texture, CU_TR_FILTER_MODE_LINEAR));
  EQ(GET(CUfilter_mode, D(cuTexRefGetFilterMode)(&out, texture)), CU_TR_FILTER_MODE_LINEAR);
  OK(D(cuTexRefSetMipmapFilterMode)(texture, CU_TR_FILTER_MODE_LINEAR));
  EQ(GET(CUfilter_mode, D(cuTexRefGetMipmapFilterMode)(&out, texture)), CU_TR_FILTER_MODE_LINEAR);
  OK(D(cuTexRefSetMipmapLevelBias)(texture, 0.5));
  EQ(GET(float, D(cuTexRefGetMipmapLevelBias)(&out, texture)), 0.5);
  OK(D(cuTexRefSetMipmapLevelClamp)(texture, 1, 2));
  EQ(GET(float, D(cuTexRefGetMipmapLevelClamp)(&out, &most, texture)), 1);
  EQ(most, 2);
  OK(D(cuTexRefSetMaxAnisotropy)(texture, 4));
  EQ(GET(int, D(cuTexRefGetMaxAnisotropy)(&out, texture)), 4);
  OK(D(cuTexRefSetAddressMode)(texture, 1, CU_TR_ADDRESS_MODE_MIRROR));
  EQ(GET(CUaddress_mode, D(cuTexRefGetAddressMode)(&out, texture, 1)), CU_TR_ADDRESS_MODE_MIRROR);
  FAILS(D(cuTexRefSetAddressMode)(texture, 3, CU_TR_ADDRESS_MODE_MIRROR), CUDA_ERROR_INVALID_VALUE);
  EQ(GET(unsigned, D(cuTexRefGetFlags)(&out, texture)), CU_TRSF_READ_AS_INTEGER);
  EQ(GET(CUarray_format, D(cuTexRefGetFormat)(&out, nullptr, texture)), CU_AD_FORMAT_SIGNED_INT32);
  EQ(GET(int, D(cuTexRefGetFormat)(nullptr, &out, texture)), 1);
  CUDA_ARRAY3D_DESCRIPTOR shape = {WIDTH, WIDTH, 0, CU_AD_FORMAT_FLOAT, 1, 0};
  auto mipmap = GET(CUmipmappedArray, D(cuMipmappedArrayCreate)(&out, &shape, 3));
  OK(D(cuTexRefSetMipmappedArray)(texture, mipmap, CU_TRSA_OVERRIDE_FORMAT));
  EQ(GET(CUmipmappedArray, D(cuTexRefGetMipmappedArray)(&out, texture)), mipmap);
  OK(D(cuTexRefDestroy)(GET(CUtexref, D(cuTexRefCreate)(&out))));
}

CASE(launch_set_up_step_by_step) {
  start();
  CUfunction number = function("number");
  int *values = on_device(N);
  OK(D(cuFuncSetBlockShape)(number, 32, 1, 1));
  OK(D(cuFuncSetSharedSize)(number, 64));
  OK(D(cuParamSetf)(number, 12, 2));
  OK(D(cuParamSetv)(number, 0, &values, 8));
  OK(D(cuParamSeti)(number, 8, 5));
  OK(D(cuParamSetSize)(number, 16));
  OK(D(cuLaunchGrid)(number, 4, 1));
  OK(D(cuParamSeti)(number, 8, 7));
  OK(D(cuLaunchGridAsync)(number, 2, 1, new_stream()));
  OK(D(cuParamSeti)(number, 8, 9));
  OK(D(cuLaunch)(number));
  HOLDS(values, N, (i < 32 ? 9 : i < 64 ? 7 : 5) + 2 * (i % 32) + 1000 * (i / 32));
  FAILS(D(cuLaunchGrid)(number, 0, 1), CUDA_ERROR_INVALID_VALUE);
}

CASE(attached_context_lives_until_its_last_detach) {
  MUST(D(cuInit)(0));
  CUcontext context = GET(CUcontext, D(cuCtxCreate)(&out, nullptr, 0, 0));
  EQ(GET(CUcontext, D(cuCtxAttach)(&out, 0)), context);
  OK(D(cuCtxDetach)(context));
  OK(D(cuMemsetD8)(GET(CUdeviceptr, D(cuMemAlloc)(&out, 16)), 1, 16));
  OK(D(cuCtxDetach)(context));
  EQ(GET(CUcontext, D(cuCtxGetCurrent)(&out)), nullptr);
}
