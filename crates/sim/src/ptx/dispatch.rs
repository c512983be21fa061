//! The list of PTX's instructions, with the function that decodes each.

use super::body::Body;
use super::line::Line;
use super::{Error, Result, access, asynchronous, compare, control, convert, float, integer, invalid, matrix};
use crate::program::Op;

/// Decodes one instruction, and emits its code.
pub fn dispatch<'a>(body: &mut Body<'_, 'a>, line: &mut Line<'a>) -> Result<()> {
    match line.opcode {
        "add" | "sub" | "mul" | "mad" | "div" | "abs" | "neg" | "min" | "max" if line.is_float() => {
            float::arithmetic(body, line)
        }
        "fma" | "rcp" | "sqrt" | "rsqrt" | "sin" | "cos" | "lg2" | "ex2" | "tanh" | "copysign" | "testp" => {
            float::arithmetic(body, line)
        }
        "add" | "sub" | "mul" | "mad" | "div" | "abs" | "neg" | "min" | "max" | "addc" | "subc" | "madc" | "rem"
        | "mul24" | "mad24" | "sad" | "dp4a" | "dp2a" => integer::arithmetic(body, line),
        "and" | "or" | "xor" | "not" | "cnot" | "lop3" | "shl" | "shr" | "shf" | "popc" | "clz" | "brev" | "bfind"
        | "bfe" | "bfi" | "bmsk" | "szext" | "prmt" | "fns" => integer::bitwise(body, line),
        opcode if opcode.starts_with('v') && opcode.ends_with(['2', '4']) => integer::packed_video(body, line),
        "set" | "setp" => compare::compare(body, line),
        "selp" | "slct" => compare::select(body, line),
        "mov" => convert::mov(body, line),
        "cvt" => convert::cvt(body, line),
        "ld" | "ldu" => access::load(body, line),
        "st" => access::store(body, line),
        "atom" | "red" => access::atomic(body, line),
        "cvta" | "isspacep" | "mapa" | "getctarank" => access::convert_address(body, line),
        "tex" | "suld" | "sust" => access::texture(body, line),
        "cp" => asynchronous::copy(body, line),
        "mbarrier" => asynchronous::mbarrier(body, line),
        "mma" | "wmma" | "ldmatrix" | "stmatrix" | "movmatrix" => matrix::decode(body, line),
        "bra" | "brx" | "call" | "ret" | "exit" | "trap" | "brkpt" | "nanosleep" => control::flow(body, line),
        "bar" | "barrier" => control::barrier(body, line),
        "shfl" | "vote" | "match" | "redux" | "elect" | "activemask" => control::collective(body, line),
        // Orderings and hints. A fence is all that any of them needs, since one thread runs all kernels, and starts
        // none before its stream gets there.
        "membar" | "fence" | "prefetch" | "prefetchu" | "pmevent" | "griddepcontrol" | "createpolicy" => {
            line.modifiers.clear();
            body.emit(Op::Fence);
            Ok(())
        }
        // The rest of PTX.
        "alloca"
        | "applypriority"
        | "clusterlaunchcontrol"
        | "discard"
        | "fabric"
        | "istypep"
        | "multimem"
        | "setmaxnreg"
        | "stackrestore"
        | "stacksave"
        | "suq"
        | "sured"
        | "tcgen05"
        | "tensormap"
        | "tld4"
        | "txq"
        | "vabsdiff"
        | "vadd"
        | "vmad"
        | "vmax"
        | "vmin"
        | "vset"
        | "vshl"
        | "vshr"
        | "vsub"
        | "wgmma" => Err(Error::Unsupported),
        opcode => invalid(format!("'{opcode}' is not an instruction")),
    }
}
