//! Follows each path of a crate to the file that defines what it names.
//!
//! Naming a module imports nothing, and neither does a re-export: only items count, in the file that defines them. A
//! glob imports the names that the file goes on to use, and the traits of its module, which are used without being
//! named. Types are not inferred, so a call of a method is no import.

use std::collections::{BTreeMap, BTreeSet};
use std::ptr;

use crate::tree::{FileId, Kind, ModuleId, ROOT, Tree, Use, WrittenPath};

/// One file's use of an item that another file defines.
pub struct Import {
    pub from: FileId,
    pub to: FileId,
    pub line: usize,
    /// The item's name where it is defined.
    pub name: String,
}

/// What a name leads to.
#[derive(Clone, PartialEq)]
enum Target {
    Module(ModuleId),
    Item {
        file: FileId,
        name: String,
        kind: Kind,
    },
    /// Something of another crate.
    Outside,
}

/// A glob, with the module that it opens.
#[derive(PartialEq)]
struct Glob {
    /// `None` for a module of another crate, or an enum.
    module: Option<ModuleId>,
    line: usize,
    is_private: bool,
}

/// Resolves the paths of one crate.
pub struct Resolver<'a> {
    tree: &'a Tree,
    /// The globs of each module.
    globs: Vec<Vec<Glob>>,
}

impl<'a> Resolver<'a> {
    pub fn new(tree: &'a Tree) -> Self {
        let mut resolver = Resolver { tree, globs: tree.module_ids().map(|_| Vec::new()).collect() };
        // A glob's own path may start with a name that another glob brings.
        loop {
            let globs: Vec<_> = tree.module_ids().map(|module| resolver.globs_of(module)).collect();
            if globs == resolver.globs {
                return resolver;
            }
            resolver.globs = globs;
        }
    }

    /// The first import for each pair of files.
    pub fn imports(&self) -> Vec<Import> {
        let mut all = Vec::new();
        for id in self.tree.module_ids() {
            let module = self.tree.module(id);
            let from = module.file;
            let used = module.uses.iter().filter(|leaf| leaf.is_private).map(|leaf| &leaf.path);
            for path in used.chain(&module.mentions) {
                all.extend(self.items(id, path).map(|(to, name)| Import { from, to, line: path.line, name }));
            }
            for glob in self.globs[id.0].iter().filter(|glob| glob.is_private) {
                let Some(opened) = glob.module.map(|opened| self.tree.module(opened)) else { continue };
                for definition in opened.definitions.iter().filter(|it| it.kind == Kind::Trait && !it.is_private) {
                    all.push(Import { from, to: opened.file, line: glob.line, name: definition.name.clone() });
                }
            }
        }
        all.retain(|import| import.from != import.to);
        all.sort_by_key(|import| (import.from, import.to, import.line));
        all.dedup_by_key(|import| (import.from, import.to));
        all
    }

    /// The files with an `impl` block for the crate's type `name`, and the line of the first in each.
    pub fn impl_blocks(&self, name: &str) -> BTreeMap<FileId, usize> {
        let mut lines = BTreeMap::new();
        for id in self.tree.module_ids() {
            let module = self.tree.module(id);
            for path in &module.implemented {
                if self.items(id, path).any(|(_, found)| found == name) {
                    lines.entry(module.file).or_insert(path.line);
                }
            }
        }
        lines
    }

    /// The file and the name of each item of this crate that `path` leads to.
    fn items(&self, module: ModuleId, path: &WrittenPath) -> impl Iterator<Item = (FileId, String)> {
        self.resolve(module, path, &mut Vec::new()).into_iter().filter_map(|target| match target {
            Target::Item { file, name, .. } => Some((file, name)),
            Target::Module(_) | Target::Outside => None,
        })
    }

    fn globs_of(&self, module: ModuleId) -> Vec<Glob> {
        let leaves = self.tree.module(module).uses.iter().filter(|leaf| leaf.name.is_none());
        let open = |leaf: &Use| {
            let module = first_module(&self.resolve(module, &leaf.path, &mut Vec::new()));
            Glob { module, line: leaf.path.line, is_private: leaf.is_private }
        };
        leaves.map(open).collect()
    }

    /// What `path` means in `start`. One name can be a module and a function at once. `following` has the `use`
    /// lines that led here, which cannot explain themselves.
    fn resolve(&self, start: ModuleId, path: &WrittenPath, following: &mut Vec<&'a Use>) -> Vec<Target> {
        let mut targets = vec![Target::Module(start)];
        for (index, segment) in path.segments.iter().enumerate() {
            let Some(module) = first_module(&targets) else {
                // The rest of the path names a variant or a method, which only types and traits have.
                targets.retain(|target| !matches!(target, Target::Item { kind: Kind::Value, .. }));
                break;
            };
            targets = match segment.as_str() {
                "crate" => vec![Target::Module(ROOT)],
                "self" => vec![Target::Module(module)],
                "super" => self.tree.module(module).parent.map(Target::Module).into_iter().collect(),
                name => self.look_up(module, name, module, following, &mut BTreeSet::new()),
            };
            if targets.is_empty() {
                targets.extend(self.fall_back(module, segment, index));
            }
        }
        targets
    }

    /// What `name` means in `module`, as `viewer` sees it. `searched` has the modules that globs have led to already.
    fn look_up(
        &self,
        id: ModuleId,
        name: &str,
        viewer: ModuleId,
        following: &mut Vec<&'a Use>,
        searched: &mut BTreeSet<ModuleId>,
    ) -> Vec<Target> {
        if !searched.insert(id) {
            return Vec::new();
        }
        let module = self.tree.module(id);
        let is_visible = |is_private: bool| !is_private || self.tree.is_within(viewer, id);

        let mut targets = Vec::new();
        let mut guess = None;
        for definition in module.definitions.iter().filter(|it| it.name == name && is_visible(it.is_private)) {
            let item = Target::Item { file: module.file, name: name.into(), kind: definition.kind };
            match definition.kind {
                Kind::Module(child) => targets.push(Target::Module(child)),
                Kind::FromMacro => guess = Some(item),
                Kind::Type | Kind::Trait | Kind::Value | Kind::Macro => targets.push(item),
            }
        }
        for leaf in module.uses.iter().filter(|it| it.name.as_deref() == Some(name) && is_visible(it.is_private)) {
            if !following.iter().any(|followed| ptr::eq(*followed, leaf)) {
                following.push(leaf);
                targets.extend(self.resolve(id, &leaf.path, following));
                following.pop();
            }
        }
        if targets.is_empty() {
            let visible = self.globs[id.0].iter().filter(|glob| is_visible(glob.is_private));
            for opened in visible.filter_map(|glob| glob.module) {
                targets.extend(self.look_up(opened, name, id, following, searched));
            }
        }
        if targets.is_empty() {
            targets.extend(guess);
        }
        targets
    }

    /// What the segment at `index` of a path means, if `module` has no such name.
    fn fall_back(&self, module: ModuleId, name: &str, index: usize) -> Option<Target> {
        let item = |file, kind| Target::Item { file, name: name.into(), kind };
        if name.ends_with('!') {
            // `#[macro_use]` and `#[macro_export]` carry a macro to other modules with no `use`.
            if index > 0 && module != ROOT {
                return None;
            }
            let owner = self.tree.modules.iter().find(|owner| owner.definitions.iter().any(|it| it.name == name))?;
            return Some(item(owner.file, Kind::Macro));
        }
        let has_outside_glob = self.globs[module.0].iter().any(|glob| glob.module.is_none());
        if index == 0 || module == ROOT || has_outside_glob {
            return Some(Target::Outside);
        }
        // The crate compiles, so some macro in that module must define the name.
        Some(item(self.tree.module(module).file, Kind::FromMacro))
    }
}

fn first_module(targets: &[Target]) -> Option<ModuleId> {
    targets.iter().find_map(|target| match target {
        Target::Module(module) => Some(*module),
        _ => None,
    })
}
