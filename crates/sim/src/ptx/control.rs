//! Decodes branches, calls, barriers, and the instructions that the lanes of a warp execute together.

use super::body::Body;
use super::lex::Operand;
use super::line::{Line, U32, U64};
use super::module::{Externals, Symbol};
use super::{Error, Result, invalid};
use crate::program::*;

fn symbol<'a>(body: &mut Body<'_, 'a>, operand: &Operand<'a>) -> Result<Symbol> {
    if let Operand::Name(name, 0) = operand { body.resolve(name) } else { invalid("a name was expected") }
}

fn branch<'a>(body: &mut Body<'_, 'a>, target: &Operand<'a>) -> Result<Flow> {
    if let Symbol::Label(label) = symbol(body, target)? { Ok(Flow::Branch(label)) } else { invalid("not a label") }
}

/// Decodes the instructions that move lanes elsewhere, end them or put them to sleep.
pub fn flow<'a>(body: &mut Body<'_, 'a>, line: &mut Line<'a>) -> Result<()> {
    line.ignore(&["uni", "idx", "u32"]);
    let flow = match line.opcode {
        "bra" => branch(body, line.operand(0)?)?,
        "brx" if body.guard.is_none() => return branch_by_index(body, line),
        "call" => return call(body, line),
        "ret" => Flow::Return,
        "exit" => Flow::Exit,
        "trap" | "brkpt" => Flow::Trap,
        "nanosleep" => Flow::Sleep(body.source(line.operand(0)?, U32)?),
        _ => return Err(Error::Unsupported),
    };
    body.emit_flow(flow);
    Ok(())
}

/// Decodes `brx.idx` into one guarded branch for each target, and a trap for an index that is out of range.
fn branch_by_index<'a>(body: &mut Body<'_, 'a>, line: &Line<'a>) -> Result<()> {
    let index = body.source(line.operand(0)?, U32)?;
    let is_chosen = body.temporary();
    let Symbol::BranchTargets(list_position) = symbol(body, line.operand(1)?)? else {
        return invalid("not a list of labels");
    };
    let own_position = std::mem::replace(&mut body.module.tokens.position, list_position);
    let targets = body.module.tokens.operands()?;
    body.module.tokens.position = own_position;
    for (target, number) in targets.iter().zip(0..) {
        let branch = branch(body, target)?;
        body.emit_alu(is_chosen, &[index], alu(move |index, _, _, _| u64::from(index as u32 == number)));
        body.guard = Some(Guard { predicate: is_chosen, is_negated: false });
        body.emit_flow(branch);
        body.guard = None;
    }
    body.emit_flow(Flow::Trap);
    Ok(())
}

/// Returns the function that the driver supplies under a name.
fn builtin_named(name: &str) -> Option<Builtin> {
    Some(match name {
        "vprintf" => Builtin::Printf,
        "__assertfail" => Builtin::AssertFail,
        "malloc" => Builtin::Malloc,
        "free" => Builtin::Free,
        "cudaGraphSetConditional" => Builtin::SetConditional,
        _ => Builtin::Runtime(RuntimeCall::named(name)?),
    })
}

/// Decodes `call (results), function, (arguments)`, in which both lists may be left out.
fn call<'a>(body: &mut Body<'_, 'a>, line: &Line<'a>) -> Result<()> {
    let (results, rest) = match &line.operands[..] {
        [Operand::List(results), rest @ ..] => (&results[..], rest),
        all => (&[][..], all),
    };
    let (name, arguments) = match rest {
        [Operand::Name(name, 0), Operand::List(arguments), ..] => (*name, &arguments[..]),
        [Operand::Name(name, 0), ..] => (*name, &[][..]),
        _ => return invalid("'call' needs a function"),
    };
    let callee = match (body.look_up(name), builtin_named(name)) {
        (Some(Symbol::Function(function)), _) => {
            body.uses.functions.push(function);
            Callee::Function(function)
        }
        (Some(_), _) => {
            body.uses.calls_pointers = true;
            Callee::Pointer(body.source(&rest[0], U64)?)
        }
        (None, Some(builtin)) => {
            body.uses.needs_heap |= matches!(builtin, Builtin::Malloc | Builtin::Free | Builtin::Runtime(_));
            Callee::Builtin(builtin)
        }
        (None, None) => {
            // A real driver supplies the rest of the device runtime too, so a call of it is valid.
            let is_runtime = name.trim_start_matches('_').starts_with("cuda");
            if !is_runtime && body.module.externals == Externals::MustBeDefined {
                return invalid(format!("unresolved extern function '{name}'"));
            }
            body.emit_unsupported(&format!("the device function {name}"));
            return Ok(());
        }
    };
    let arguments = arguments.iter().map(|argument| body.slot(argument)).collect::<Result<_>>()?;
    let results = results.iter().map(|result| body.slot(result)).collect::<Result<_>>()?;
    body.emit_flow(Flow::Call(Box::new(Call { callee, arguments, results })));
    Ok(())
}

/// Decodes `bar` and `barrier`, for a warp, a block or a cluster.
pub fn barrier<'a>(body: &mut Body<'_, 'a>, line: &mut Line<'a>) -> Result<()> {
    line.ignore(&["cta", "aligned", "release", "acquire", "relaxed", "u32", "pred"]);
    let scope = line.take_one_of(&["warp", "cluster"]);
    let action = line.take_one_of(&["sync", "arrive", "wait", "red"]);
    let flow = match (scope, action) {
        (Some("warp"), Some("sync")) => Flow::sync_lanes(body.source(line.operand(0)?, U32)?),
        (Some("cluster"), Some("arrive")) => Flow::ClusterArrive,
        (Some("cluster"), Some("wait")) => Flow::ClusterWait,
        (None, Some(action @ ("sync" | "arrive" | "red"))) => block_barrier(body, line, action)?,
        _ => return Err(Error::Unsupported),
    };
    body.emit_flow(flow);
    Ok(())
}

/// Decodes the operands of a block's barrier: its number and perhaps a count of threads. A reduction has its result
/// before those, and its predicate after them.
fn block_barrier<'a>(body: &mut Body<'_, 'a>, line: &mut Line<'a>, action: &str) -> Result<Flow> {
    let mut operands = line.operands.clone();
    let mut reduction = None;
    if action == "red" {
        let kind = match line.take_one_of(&["popc", "and", "or"]).ok_or(Error::Unsupported)? {
            "popc" => ReductionKind::Count,
            "and" => ReductionKind::All,
            _ => ReductionKind::Any,
        };
        let [to, middle @ .., predicate] = &line.operands[..] else { return invalid("too few operands") };
        reduction = Some(BarrierReduction { kind, to: body.destination(to)?, predicate: body.source(predicate, U32)? });
        operands = middle.to_vec();
    }
    let sources = body.source_list(&operands, U32)?;
    let Some(&id) = sources.first() else { return invalid("a barrier needs a number") };
    Ok(Flow::Barrier { id, threads: sources.get(1).copied(), waits: action != "arrive", reduction })
}

/// Decodes shuffles, votes, `match`, `redux`, `elect` and `activemask`.
pub fn collective<'a>(body: &mut Body<'_, 'a>, line: &mut Line<'a>) -> Result<()> {
    let to = body.destination_pair(line.operand(0)?)?;
    let names_members = line.take_flag("sync");
    let ty = if line.opcode == "elect" { U32 } else { line.take_type()? };
    let mode = line.take_first().unwrap_or("");
    let kind = match (line.opcode, mode) {
        ("activemask", "") => {
            body.emit(Op::Special { to: to[0], which: Special::ActiveMask });
            return Ok(());
        }
        ("elect", "") => Collective::Elect,
        ("shfl", "up") => Collective::ShuffleUp,
        ("shfl", "down") => Collective::ShuffleDown,
        ("shfl", "bfly") => Collective::ShuffleButterfly,
        ("shfl", "idx") => Collective::ShuffleIndex,
        ("vote", "all") => Collective::All,
        ("vote", "any") => Collective::Any,
        ("vote", "uni") => Collective::Uniform,
        ("vote", "ballot") => Collective::Ballot,
        ("match", "any") => Collective::MatchAny(ty.mask()),
        ("match", "all") => Collective::MatchAll(ty.mask()),
        ("redux", _) if ty.format().is_none() => Collective::Reduce(match mode {
            "add" => u32::wrapping_add,
            "min" if ty.is_signed() => |a, b| (a as i32).min(b as i32) as u32,
            "max" if ty.is_signed() => |a, b| (a as i32).max(b as i32) as u32,
            "min" => u32::min,
            "max" => u32::max,
            "and" => |a, b| a & b,
            "or" => |a, b| a | b,
            "xor" => |a, b| a ^ b,
            _ => return Err(Error::Unsupported),
        }),
        _ => return Err(Error::Unsupported),
    };
    let count = match line.opcode {
        "shfl" => 3,
        "elect" => 0,
        _ => 1,
    };
    // With `.sync`, one more operand names the lanes that take part.
    let sources = body.sources(line, count + usize::from(names_members), U32)?;
    let from = std::array::from_fn(|index| sources.get(index).copied().unwrap_or(UNUSED));
    body.emit_flow(Flow::Collective { kind, to, from, members: sources.get(count).copied() });
    Ok(())
}
