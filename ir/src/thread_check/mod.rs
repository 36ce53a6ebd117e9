//! The validator for thread programs. It holds a kernel to what can be seen without running it:
//!
//! - every variable is in scope, and every operand has the type that its place demands;
//! - register indices and the bounds of unrolled loops are constant once loops are unrolled;
//! - only `written` buffers are written;
//! - instructions exist on the architecture, in the shapes asked for;
//! - the launch and its tensor maps are within the hardware's limits.

mod expr;
mod limits;
mod stmt;

pub use expr::type_of;

use crate::target::Arch;
use crate::thread::{Kernel, Stmt, Var, VarId};

/// Why a kernel is not a valid thread program.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{cause}{}", statement.as_ref().map(|text| format!(", in {text}")).unwrap_or_default())]
pub struct Invalid {
    pub cause: String,
    /// The start of the innermost statement at fault, if one is.
    pub statement: Option<String>,
}

type Checked<T = ()> = Result<T, String>;

fn require(holds: bool, cause: impl FnOnce() -> String) -> Checked {
    if holds { Ok(()) } else { Err(cause()) }
}

/// What is known of a variable in scope.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// Known at compile time once loops are unrolled.
    Constant,
    /// The variable of a loop that is not unrolled.
    Counter,
    Other,
}

struct Checker<'a> {
    kernel: &'a Kernel,
    arch: Arch,
    /// For each variable, its declarations in scope, innermost last.
    roles: Vec<Vec<Role>>,
    declared: Vec<VarId>,
    assigned: Vec<bool>,
    current: Option<&'a Stmt>,
}

impl Kernel {
    /// Checks the invariants that the printer and the emulator rely on.
    pub fn check(&self, arch: Arch) -> Result<(), Invalid> {
        let (roles, assigned) = (vec![Vec::new(); self.vars.len()], self.assigned());
        let mut checker = Checker { kernel: self, arch, roles, declared: Vec::new(), assigned, current: None };
        limits::check(self, arch).and_then(|()| checker.body(&self.body)).map_err(|cause| Invalid {
            cause,
            statement: checker.current.map(|stmt| format!("{stmt:?}").chars().take(400).collect()),
        })
    }

    /// For each variable, whether an `Assign` changes it.
    pub fn assigned(&self) -> Vec<bool> {
        let mut assigned = vec![false; self.vars.len()];
        mark_assigned(&self.body, &mut assigned);
        assigned
    }

    /// A variable's description.
    pub fn var(&self, var: VarId) -> &Var {
        &self.vars[var.0 as usize]
    }
}

fn mark_assigned(body: &[Stmt], assigned: &mut [bool]) {
    for stmt in body {
        match stmt {
            Stmt::Assign(var, _) if (var.0 as usize) < assigned.len() => assigned[var.0 as usize] = true,
            Stmt::For { body, .. } => mark_assigned(body, assigned),
            Stmt::If { then, otherwise, .. } => [then, otherwise].iter().for_each(|body| mark_assigned(body, assigned)),
            _ => {}
        }
    }
}

impl<'a> Checker<'a> {
    fn lookup(&self, id: VarId, is_array: bool) -> Checked<&'a Var> {
        let var = self.kernel.vars.get(id.0 as usize).ok_or_else(|| format!("there is no variable {}", id.0))?;
        require(var.len.is_some() == is_array && var.len != Some(0), || {
            format!(
                "`{}` must be {}",
                var.name,
                if is_array { "an array of at least one register" } else { "a scalar" }
            )
        })?;
        Ok(var)
    }

    fn in_scope(&self, id: VarId, is_array: bool) -> Checked<&'a Var> {
        let var = self.lookup(id, is_array)?;
        require(self.role(id).is_some(), || format!("`{}` (variable {}) is not in scope", var.name, id.0))?;
        Ok(var)
    }

    fn role(&self, id: VarId) -> Option<Role> {
        self.roles[id.0 as usize].last().copied()
    }

    fn declare(&mut self, id: VarId, role: Role) {
        self.roles[id.0 as usize].push(role);
        self.declared.push(id);
    }

    fn scoped(&mut self, check: impl FnOnce(&mut Self) -> Checked) -> Checked {
        let mark = self.declared.len();
        check(self)?;
        for id in self.declared.drain(mark..) {
            self.roles[id.0 as usize].pop();
        }
        Ok(())
    }

    fn body(&mut self, body: &'a [Stmt]) -> Checked {
        self.scoped(|checker| {
            body.iter().try_for_each(|stmt| {
                checker.current = Some(stmt);
                checker.stmt(stmt)
            })
        })
    }
}
