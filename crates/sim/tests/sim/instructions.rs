//! Single instructions, at the edges of their definitions.

use crate::harness::*;

/// Runs PTX in one thread. Registers `h`, `r` and `d` have 16, 32 and 64 bits; the result is the last one named.
fn evaluate(code: &str, result: &str) -> u64 {
    // SAFETY: the text ends in a NUL, and the launch has the kernel's one argument.
    unsafe {
        let store = match result {
            "p" => "selp.b32 r, 1, 0, p; st.global.b32 [out], r",
            "h" => "st.global.b16 [out], h",
            "r" => "st.global.b32 [out], r",
            _ => "st.global.b64 [out], d",
        };
        let text = format!(
            ".entry k(.param .u64 o) {{ .reg .pred p, q; .reg .b16 h, h1; .reg .b32 r, r1; .reg .b64 d, out;
         ld.param.u64 out, [o]; {code}; {store}; }}"
        );
        let out = zeros::<u64>(1);
        assert_eq!(run(function(load(&ptx(&text)), "k"), 1, 1, &[out.0]), CUDA_SUCCESS, "{code}");
        out.read()[0]
    }
}

fn check(cases: &[(&str, &str, u64)]) {
    let _gpu = Gpu::new();
    let wrong = cases.iter().map(|&(code, result, expected)| (code, evaluate(code, result), expected));
    let wrong: Vec<_> = wrong.filter(|(_, found, expected)| found != expected).collect();
    assert!(wrong.is_empty(), "{wrong:#x?}");
}

#[test]
fn integers() {
    check(&[
        ("add.sat.s32 r, 0x7fffffff, 1", "r", 0x7fff_ffff),
        ("sub.sat.s32 r, -2147483647, 5", "r", 0x8000_0000),
        ("mul.hi.s32 r, -2, 3", "r", 0xffff_ffff),
        ("mul.hi.u32 r, -2, 3", "r", 2),
        ("mul.hi.u64 d, -1, -1", "d", u64::MAX - 1),
        ("mul.wide.s16 r, -2, 300", "r", -600i32 as u32 as u64),
        ("mad.wide.u32 d, -1, 2, 3", "d", 0x2_0000_0001),
        ("mul24.lo.s32 r, 0xffffff, 5", "r", -5i32 as u32 as u64),
        ("mul24.hi.u32 r, 0x800000, 0x800000", "r", 1 << 30),
        ("div.s32 r, -7, 2", "r", -3i32 as u32 as u64),
        ("rem.s32 r, -7, 2", "r", 0xffff_ffff),
        ("div.u32 r, 7, 0", "r", 0xffff_ffff),
        ("div.s64 d, 0x8000000000000000, -1", "d", 1 << 63),
        ("abs.s32 r, -5", "r", 5),
        ("min.s32 r, -1, 1", "r", 0xffff_ffff),
        ("min.u32 r, -1, 1", "r", 1),
        ("max.s16x2 r, 0xffff0002, 0x00010001", "r", 0x0001_0002),
        ("sad.s32 r, -3, 4, 10", "r", 17),
        ("dp4a.s32.u32 r, 0x01ff0203, 0x0101ff01, 1", "r", 514),
        ("dp2a.hi.u32.u32 r, 0x00020003, 0x0405ffff, 0", "r", 23),
        ("vsub4.s32.s32.s32.sat r, 0x807f0501, 0x01ff0302, 0", "r", 0x807f_02ff),
        ("vabsdiff2.u32.u32.u32.add r, 0x00010009, 0x00050002, 100", "r", 111),
        ("vset4.u32.u32.le r, 0x01ff0203, 0x02010203, 0", "r", 0x0100_0101),
        ("add.cc.u32 r1, -1, 1; addc.u32 r, 5, 0", "r", 6),
        ("sub.cc.u64 d, 0, 1; subc.u64 d, 5, 0", "d", 4),
        ("mad.lo.cc.u32 r1, -1, 1, 1; madc.hi.u32 r, -1, 4, 0", "r", 4),
        // What overflows a register must not reach a later instruction.
        ("add.u32 r1, 0xffffffff, 2; shr.u32 r, r1, 1", "r", 0),
        ("add.u32 r1, 0xffffffff, 2; cvt.u64.u32 d, r1", "d", 1),
        ("add.u32 r1, 0xffffffff, 2; setp.eq.u32 p, r1, 1", "p", 1),
    ]);
}

#[test]
fn bits() {
    check(&[
        ("shl.b32 r, 1, 32", "r", 0),
        ("shr.s32 r, -8, 100", "r", 0xffff_ffff),
        ("shr.u16 h, -8, 2", "h", 0x3ffe),
        ("shf.l.wrap.b32 r, 0x80000000, 1, 33", "r", 3),
        ("shf.r.clamp.b32 r, 1, 7, 40", "r", 7),
        ("popc.b64 r, -1", "r", 64),
        ("clz.b32 r, 0", "r", 32),
        ("brev.b32 r, 6", "r", 0x6000_0000),
        ("bfind.s32 r, -1", "r", 0xffff_ffff),
        ("bfind.shiftamt.u32 r, 0x100", "r", 23),
        ("bfe.s32 r, 0xf0, 4, 4", "r", 0xffff_ffff),
        ("bfe.u32 r, -1, 28, 8", "r", 15),
        ("bfe.s32 r, 0x80000000, 40, 1", "r", 0xffff_ffff),
        ("bfi.b32 r, 0xab, -1, 8, 4", "r", 0xffff_fbff),
        ("bmsk.clamp.b32 r, 4, 8", "r", 0xff0),
        ("szext.clamp.s32 r, 0x18, 4", "r", 0xffff_fff8),
        ("prmt.b32 r, 0x83020100, 0x07060504, 0x5b71", "r", 0x05ff_0701),
        ("prmt.b32.f4e r, 0x03020100, 0x07060504, 1", "r", 0x0403_0201),
        ("lop3.b32 r, 0xf0, 0xcc, 0xaa, 0x96", "r", 0x96),
        ("fns.b32 r, 0xaaaaaaaa, 3, -1", "r", 3),
        ("fns.b32 r, 0xaaaaaaaa, 2, 2", "r", 5),
        ("mov.b32 r1, 0x12345678; mov.b32 {h1, h}, r1; mov.b32 r, {h, h1}", "r", 0x5678_1234),
        ("{ .reg .b128 w; mov.b128 w, {1, 2}; mov.b128 {_, d}, w; }", "d", 2),
    ]);
}

#[test]
fn floats() {
    check(&[
        ("add.rn.f32 r, 1.0, 0f33800000", "r", 0x3f80_0000),
        ("add.rp.f32 r, 1.0, 1e-30", "r", 0x3f80_0001),
        ("sub.rz.f32 r, 1.0, 1e-30", "r", 0x3f7f_ffff),
        ("mul.rz.f32 r, 1e30, 1e30", "r", 0x7f7f_ffff),
        ("fma.rm.f32 r, 1e-20, -1e-20, 1.0", "r", 0x3f7f_ffff),
        ("div.rz.f32 r, 1.0, 3.0", "r", 0x3eaa_aaaa),
        ("mul.ftz.f32 r, 0f00000001, 1e30", "r", 0),
        ("add.sat.f32 r, 0.75, 0.75", "r", 0x3f80_0000),
        ("add.f32 r, 0f7f800000, 0fff800000", "r", 0x7fff_ffff),
        ("min.f32 r, 0f7fc00000, 2.0", "r", 0x4000_0000),
        ("max.NaN.f32 r, 0f7fc00000, 2.0", "r", 0x7fff_ffff),
        ("min.f32 r, 0.0, -0.0", "r", 0x8000_0000),
        ("max.f64 d, -0.0, 0.0", "d", 0),
        ("copysign.f32 r, -1.0, 2.0", "r", 0xc000_0000),
        ("testp.subnormal.f32 p, 0f00000001", "p", 1),
        ("ex2.approx.f32 r, 3.0", "r", 0x4100_0000),
        ("mov.b32 r1, 0x40003c00; fma.rn.f16x2 r, r1, r1, r1", "r", 0x4600_4000),
        ("mov.b32 r1, 0x40003c00; neg.f16x2 r, r1", "r", 0xc000_bc00),
        ("mov.b16 h1, 0x3fc0; mul.bf16 h, h1, h1", "h", 0x4010),
    ]);
}

#[test]
fn conversions_and_comparisons() {
    check(&[
        ("cvt.s32.s8 r, 0x180", "r", 0xffff_ff80),
        ("cvt.sat.u8.s32 r, -5", "r", 0),
        ("cvt.pack.sat.s8.s32.b32 r, 300, -2, 0xabcd1234", "r", 0x1234_7ffe),
        ("cvt.rni.s32.f32 r, 2.5", "r", 2),
        ("cvt.rmi.s32.f32 r, -0.5", "r", 0xffff_ffff),
        ("cvt.rzi.u32.f32 r, 1e20", "r", 0xffff_ffff),
        ("cvt.rzi.s32.f32 r, 0f7fc00000", "r", 0),
        ("cvt.rz.f32.u32 r, -1", "r", 0x4f7f_ffff),
        ("cvt.rn.f64.u64 d, -1", "d", 18446744073709551615f64.to_bits()),
        ("cvt.rpi.f64.f64 d, 1.25", "d", 2f64.to_bits()),
        ("cvt.rn.f16.f32 h, 65520.0", "h", 0x7c00),
        ("cvt.rn.bf16x2.f32 r, 1.0, 2.0", "r", 0x3f80_4000),
        ("cvt.rna.tf32.f32 r, 0f3f801000", "r", 0x3f80_2000),
        ("cvt.rn.satfinite.e4m3x2.f32 h, 1000.0, 1.0", "h", 0x7e38),
        ("mov.b16 h, 0x7e38; cvt.rn.f16x2.e4m3x2 r, h", "r", 0x5f00_3c00),
        ("setp.lt.s32 p, -1, 0", "p", 1),
        ("setp.lo.u32 p, -1, 0", "p", 0),
        ("setp.ne.f32 p, 0f7fc00000, 1.0", "p", 0),
        ("setp.neu.f32 p, 0f7fc00000, 1.0", "p", 1),
        ("setp.eq.s32 q, 1, 2; setp.gt.and.s32 _|p, 1, 2, !q", "p", 1),
        ("set.lt.f32.s32 r, 1, 2", "r", 0x3f80_0000),
        ("mov.b32 r, 0x40003c00; mov.b32 r1, 0x40004000; set.eq.f16x2.f16x2 r, r, r1", "r", 0x3c00_0000),
        ("slct.b32.s32 r, 1, 2, -1", "r", 2),
        ("mov.b32 r1, 1; t: .branchtargets a, b; brx.idx r1, t; a: trap; b: mov.b32 r, 9", "r", 9),
        ("{ .local .b8 l[1]; st.local.u8 [l], 0x80; ld.local.s8 r, [l]; }", "r", 0xffff_ff80),
    ]);
}

#[test]
fn atomics() {
    let after = |start: &str, atom: &str| {
        format!("st.global.b32 [out+4], {start}; {atom}; ld.global.b32 r, [out+4]; st.global.b32 [out+4], 0")
    };
    check(&[
        (&after("3", "atom.global.inc.u32 r, [out+4], 3"), "r", 0),
        (&after("0", "atom.global.dec.u32 r, [out+4], 7"), "r", 7),
        (&after("1", "red.global.min.s32 [out+4], -1"), "r", 0xffff_ffff),
        (&after("5", "atom.cas.b32 r, [out+4], 4, 9"), "r", 5),
        (&after("5", "atom.cas.b32 r, [out+4], 5, 9"), "r", 9),
        (&after("0x3f800000", "red.global.add.f32 [out+4], 1.0"), "r", 0x4000_0000),
        (&after("0x40003c00", "mov.b32 r, 0x3c003c00; atom.add.noftz.f16x2 r, [out+4], r"), "r", 0x4200_4000),
    ]);
}
