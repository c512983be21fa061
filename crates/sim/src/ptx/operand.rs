//! Turns an instruction's written operands into registers, constants and addresses.
//!
//! An operand that needs work of its own, such as a special register or `!p`, gets an instruction that computes it into
//! a temporary register.

use super::body::Body;
use super::lex::Operand;
use super::line::{Line, Type, U32, U64};
use super::module::Symbol;
use super::{Error, Result, invalid, supported};
use crate::device::MULTIPROCESSORS;
use crate::program::*;

impl<'a> Body<'_, 'a> {
    /// Returns a number as an operand.
    pub fn constant(&mut self, value: u64) -> Src {
        self.module.constant(Constant::Value(value))
    }

    /// Returns the register that an operand names. The name `_` stands for a result that is thrown away.
    pub fn destination(&mut self, operand: &Operand<'a>) -> Result<Reg> {
        match *operand {
            Operand::Name("_", 0) => Ok(SINK),
            Operand::Name(name, 0) => match self.resolve(name)? {
                Symbol::Register(register) => Ok(register),
                _ => invalid(format!("'{name}' is not a register")),
            },
            Operand::Pair(..) | Operand::List(_) => Err(Error::Unsupported),
            _ => invalid("a result must go to a register"),
        }
    }

    /// Returns the register that each of some operands names.
    pub fn destination_list(&mut self, operands: &[Operand<'a>]) -> Result<Vec<Reg>> {
        operands.iter().map(|operand| self.destination(operand)).collect()
    }

    /// Returns the two registers of `a|b`. With `a` alone, the second result is thrown away.
    pub fn destination_pair(&mut self, operand: &Operand<'a>) -> Result<[Reg; 2]> {
        let Operand::Pair(first, second) = *operand else { return Ok([self.destination(operand)?, SINK]) };
        Ok([self.destination(&Operand::Name(first, 0))?, self.destination(&Operand::Name(second, 0))?])
    }

    /// Returns the low and the high half of a 128-bit register.
    pub fn halves(&mut self, operand: &Operand<'a>) -> Result<[Reg; 2]> {
        let low = self.destination(operand)?;
        // Types are not checked, so the register may be a narrower one with none after it.
        self.function.register_count = self.function.register_count.max(low as usize + 2);
        Ok([low, if low == SINK { SINK } else { low + 1 }])
    }

    /// Returns whether an operand is a predicate. Like any use of a numbered register, this may allocate it.
    pub fn names_predicate(&mut self, operand: &Operand<'a>) -> bool {
        match self.destination(operand) {
            Ok(register) => self.predicates.contains(&register),
            Err(_) => matches!(operand, Operand::Not(_)),
        }
    }

    /// Returns an operand that is read. A number that is written in the text is converted to the type.
    pub fn source(&mut self, operand: &Operand<'a>, ty: Type) -> Result<Src> {
        match operand {
            Operand::Name(..) => Ok(match self.base_and_offset(operand)? {
                (base, 0) => base,
                (base, offset) => self.compute(&[base], alu(move |a, _, _, _| a.wrapping_add(offset))),
            }),
            Operand::Not(name) => {
                let predicate = self.source(&Operand::Name(name, 0), U32)?;
                Ok(self.compute(&[predicate], alu(|a, _, _, _| !a)))
            }
            Operand::List(list) if list.len() == 1 => self.source(&list[0], ty),
            _ => {
                let value = ty.literal(operand).ok_or(Error::Unsupported)?;
                Ok(self.constant(value))
            }
        }
    }

    /// Returns each of some operands that are read.
    pub fn source_list(&mut self, operands: &[Operand<'a>], ty: Type) -> Result<Vec<Src>> {
        operands.iter().map(|operand| self.source(operand, ty)).collect()
    }

    /// Returns the operands after an instruction's first, of which there must be exactly `count`.
    pub fn sources(&mut self, line: &Line<'a>, count: usize, ty: Type) -> Result<Vec<Src>> {
        // Too few operands are invalid. More may be a form that the simulator lacks.
        line.operand(count)?;
        supported(line.operands.len() == count + 1)?;
        self.source_list(&line.operands[1..], ty)
    }

    /// Splits an operand's value into a register or constant, and a number to add to it.
    fn base_and_offset(&mut self, operand: &Operand<'a>) -> Result<(Src, u64)> {
        let Operand::Name(name, offset) = *operand else { return Ok((self.source(operand, U64)?, 0)) };
        if name.starts_with('%')
            && self.look_up(name).is_none()
            && let Some(special) = self.special_register(name)?
        {
            return Ok((special, offset as u64));
        }
        let (base, start) = match self.resolve(name)? {
            Symbol::Register(register) => (Src::Reg(register), 0),
            Symbol::Frame(param) => (Src::Reg(FRAME), param.offset),
            Symbol::KernelParam(start) => (self.constant(PARAM_WINDOW), start),
            Symbol::Global(index) => (self.module.constant(Constant::Global(index)), 0),
            Symbol::Shared(variable) => {
                self.uses.shared_variables.push(variable);
                (self.module.constant(Constant::Shared(variable)), 0)
            }
            Symbol::Function(index) => (self.constant(CODE_WINDOW + index as u64), 0),
            _ => return invalid(format!("'{name}' has no value")),
        };
        Ok((base, (start as u64).wrapping_add(offset as u64)))
    }

    /// Returns an operand in square brackets, as an address in a state space.
    pub fn address(&mut self, operand: &Operand<'a>, mut space: StateSpace) -> Result<Address> {
        let Operand::Address(inner) = operand else { return invalid("an address must be in square brackets") };
        let [inner] = &inner[..] else { return Err(Error::Unsupported) };
        let (base, offset) = self.base_and_offset(inner)?;
        // A variable's name says which space it is in, even if the instruction does not.
        if space == StateSpace::Generic
            && let Operand::Name(name, _) = inner
        {
            match self.look_up(name) {
                Some(Symbol::Shared(_)) => space = StateSpace::Shared,
                Some(Symbol::Frame(_)) => space = StateSpace::Local,
                _ => {}
            }
        }
        Ok(Address { space, base, offset })
    }

    /// Returns where an argument or a result of a call is kept.
    pub fn slot(&mut self, operand: &Operand<'a>) -> Result<Slot> {
        if let Operand::Name(name, 0) = operand
            && let Some(Symbol::Frame(param)) = self.look_up(name)
        {
            return Ok(Slot::Frame(param));
        }
        self.source(operand, U64).map(Slot::Value)
    }

    /// Returns the value of a special register such as `%tid.x`, or nothing if PTX has none of that name.
    fn special_register(&mut self, name: &str) -> Result<Option<Src>> {
        let (name, axis) = name[1..].split_once('.').unwrap_or((&name[1..], "x"));
        let axis = ["x", "y", "z"].iter().position(|known| *known == axis).ok_or(Error::Unsupported)?;
        if let Some(value) = constant_special(name) {
            return Ok(Some(self.constant(value)));
        }
        if let Some(which) = varying_special(name, axis) {
            let to = self.temporary();
            self.emit(Op::Special { to, which });
            return Ok(Some(Src::Reg(to)));
        }
        supported(!["envreg", "pm", "aggr_", "current_"].iter().any(|prefix| name.starts_with(prefix)))?;
        Ok(None)
    }
}

/// Returns the value of a special register that is the same for every thread of every launch.
fn constant_special(name: &str) -> Option<u64> {
    Some(match name {
        "nsmid" => MULTIPROCESSORS.into(),
        "nwarpid" => 64,
        // Cooperative groups keep the state of tiles that are wider than a warp in the reserved shared memory.
        "reserved_smem_offset_begin" | "reserved_smem_offset_0" => 0,
        "reserved_smem_offset_1" => 64,
        "reserved_smem_offset_end" | "reserved_smem_offset_cap" => SHARED_START as u64,
        _ => return None,
    })
}

/// Returns a special register that has to be read while the kernel runs.
fn varying_special(name: &str, axis: usize) -> Option<Special> {
    Some(match name {
        "tid" => Special::Thread(axis),
        "ntid" => Special::BlockSize(axis),
        "ctaid" => Special::Block(axis),
        "nctaid" => Special::GridSize(axis),
        "clusterid" => Special::Cluster(axis),
        "nclusterid" => Special::ClusterCount(axis),
        "cluster_ctaid" => Special::BlockInCluster(axis),
        "cluster_nctaid" => Special::ClusterSize(axis),
        "cluster_ctarank" => Special::ClusterRank,
        "cluster_nctarank" => Special::ClusterBlocks,
        "is_explicit_cluster" => Special::IsExplicitCluster,
        "laneid" => Special::Lane,
        "warpid" => Special::Warp,
        "smid" => Special::Multiprocessor,
        "lanemask_lt" => Special::LaneMask { below: true, own: false, above: false },
        "lanemask_le" => Special::LaneMask { below: true, own: true, above: false },
        "lanemask_eq" => Special::LaneMask { below: false, own: true, above: false },
        "lanemask_ge" => Special::LaneMask { below: false, own: true, above: true },
        "lanemask_gt" => Special::LaneMask { below: false, own: false, above: true },
        "clock" | "clock64" => Special::Clock { shift: 0 },
        "clock_hi" => Special::Clock { shift: 32 },
        "globaltimer" | "globaltimer_lo" => Special::Timer { shift: 0 },
        "globaltimer_hi" => Special::Timer { shift: 32 },
        // Cooperative groups find the grid's barrier through these two.
        "envreg1" => Special::Workspace { shift: 32 },
        "envreg2" => Special::Workspace { shift: 0 },
        "gridid" => Special::GridId,
        "current_graph_exec" => Special::CurrentGraph,
        "dynamic_smem_size" => Special::DynamicSharedBytes,
        "total_smem_size" => Special::TotalSharedBytes,
        _ => return None,
    })
}
