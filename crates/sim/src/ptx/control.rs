//! Branches, calls, barriers, and instructions that the lanes of a warp do together.

use super::body::Body;
use super::lex::Operand;
use super::line::{Line, U32, U64};
use super::module::Symbol;
use super::{Error, Result, invalid};
use crate::program::*;

fn symbol<'a>(body: &mut Body<'_, 'a>, operand: &Operand<'a>) -> Result<Symbol> {
    if let Operand::Name(name, 0) = operand { body.known(name) } else { invalid("a name was expected") }
}

fn branch<'a>(body: &mut Body<'_, 'a>, target: &Operand<'a>) -> Result<Flow> {
    if let Symbol::Label(label) = symbol(body, target)? { Ok(Flow::Branch(label)) } else { invalid("not a label") }
}

pub fn jump<'a>(body: &mut Body<'_, 'a>, line: &mut Line<'a>) -> Result<()> {
    line.modifiers.retain(|it| !["uni", "idx", "u32"].contains(it));
    let flow = match line.opcode {
        "bra" => branch(body, line.operand(0)?)?,
        "brx" if body.guard.is_none() => return branch_by_index(body, line),
        "call" => return call(body, line),
        "ret" => Flow::Return,
        "exit" => Flow::Exit,
        "trap" | "brkpt" => Flow::Trap,
        "nanosleep" => Flow::Sleep(body.source(line.operand(0)?, U32)?),
        _ => return Err(Error::Lacking),
    };
    body.flow(flow);
    Ok(())
}

/// Becomes one guarded branch for each target.
fn branch_by_index<'a>(body: &mut Body<'_, 'a>, line: &Line<'a>) -> Result<()> {
    let (index, chosen) = (body.source(line.operand(0)?, U32)?, body.temporary());
    let Symbol::Targets(list) = symbol(body, line.operand(1)?)? else { return invalid("not a list of labels") };
    let resume = std::mem::replace(&mut body.module.tokens.position, list);
    let targets = body.module.tokens.operands(";", 0)?;
    body.module.tokens.position = resume;
    for (target, number) in targets.iter().zip(0..) {
        body.assign(chosen, &[index], alu(move |a, _, _, _| u64::from(a as u32 == number)));
        body.guard = Some((chosen, true));
        branch(body, target).map(|flow| body.flow(flow))?;
        body.guard = None;
    }
    body.flow(Flow::Trap);
    Ok(())
}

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
    let callee = match (body.lookup(name), name) {
        (Some(Symbol::Function(function)), _) => {
            body.uses.functions.push(function);
            Callee::Function(function)
        }
        (Some(_), _) => {
            body.uses.calls_pointers = true;
            Callee::Pointer(body.source(&rest[0], U64)?)
        }
        (None, "vprintf") => Callee::Builtin(Builtin::Printf),
        (None, "__assertfail") => Callee::Builtin(Builtin::AssertFail),
        (None, "cudaGraphSetConditional") => Callee::Builtin(Builtin::SetConditional),
        (None, "malloc" | "free") => {
            body.uses.heap = true;
            Callee::Builtin(if name == "free" { Builtin::Free } else { Builtin::Malloc })
        }
        (None, _) if Runtime::named(name).is_some() => {
            body.uses.heap = true;
            Callee::Builtin(Builtin::Runtime(Runtime::named(name).ok_or(Error::Lacking)?))
        }
        // The rest of the device's runtime, which a real driver supplies.
        (None, _) if name.trim_start_matches('_').starts_with("cuda") || !body.module.is_whole => {
            body.lacks(format!("the device function {name}"));
            return Ok(());
        }
        (None, _) => return invalid(format!("unresolved extern function '{name}'")),
    };
    let mut places = |operands: &[Operand<'a>]| operands.iter().map(|it| body.place(it)).collect::<Result<Vec<_>>>();
    let call = Call { callee, arguments: places(arguments)?, results: places(results)? };
    body.flow(Flow::Call(Box::new(call)));
    Ok(())
}

pub fn barrier<'a>(body: &mut Body<'_, 'a>, line: &mut Line<'a>) -> Result<()> {
    line.modifiers.retain(|it| !["cta", "aligned", "release", "acquire", "relaxed", "u32", "pred"].contains(it));
    let scope = line.choice(&["warp", "cluster"]);
    let flow = match (scope, line.choice(&["sync", "arrive", "wait", "red"])) {
        (Some("warp"), Some("sync")) => {
            let members = body.source(line.operand(0)?, U32)?;
            Flow::Collective { kind: Collective::Sync, to: [SINK; 2], from: [members; 3], members: Some(members) }
        }
        (Some("cluster"), Some("arrive")) => Flow::ClusterArrive,
        (Some("cluster"), Some("wait")) => Flow::ClusterWait,
        (None, Some(action @ ("sync" | "arrive" | "red"))) => {
            let (mut operands, mut tally) = (line.operands.clone(), None);
            if action == "red" {
                let kind = match line.choice(&["popc", "and", "or"]).ok_or(Error::Lacking)? {
                    "popc" => Tally::Count,
                    "and" => Tally::All,
                    _ => Tally::Any,
                };
                let [to, middle @ .., predicate] = &line.operands[..] else { return invalid("too few operands") };
                tally = Some((kind, body.destination(to)?, body.source(predicate, U32)?));
                operands = middle.to_vec();
            }
            let sources = operands.iter().map(|it| body.source(it, U32)).collect::<Result<Vec<_>>>()?;
            let Some(&id) = sources.first() else { return invalid("a barrier needs a number") };
            Flow::Barrier { id, threads: sources.get(1).copied(), wait: action != "arrive", tally }
        }
        _ => return Err(Error::Lacking),
    };
    body.flow(flow);
    Ok(())
}

pub fn collective<'a>(body: &mut Body<'_, 'a>, line: &mut Line<'a>) -> Result<()> {
    let to = body.destinations(line.operand(0)?)?;
    let synchronises = line.flag("sync");
    let ty = if line.opcode == "elect" { U32 } else { line.ty()? };
    let mode = line.take(Some).unwrap_or("");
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
            _ => return Err(Error::Lacking),
        }),
        _ => return Err(Error::Lacking),
    };
    let count = match line.opcode {
        "shfl" => 3,
        "elect" => 0,
        _ => 1,
    };
    let sources = body.sources(line, count + usize::from(synchronises), U32)?;
    let from = std::array::from_fn(|index| sources.get(index).copied().unwrap_or(Src::Reg(FRAME)));
    body.flow(Flow::Collective { kind, to, from, members: sources.get(count).copied() });
    Ok(())
}
