//! Parses a crate's files into a [`Tree`]. It leaves out what is under `#[cfg(test)]`, and code that a build script
//! writes.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use syn::visit::{self, Visit};
use syn::{Attribute, Expr, ExprLit, Ident, ImplItem, Item, Lit, Meta, UseTree, Visibility};

use crate::tokens;
use crate::tree::{Definition, File, FileId, Kind, Module, ModuleId, Tree, Use, WrittenPath};

/// Gives the text of a file, if there is such a file.
pub type Load<'a> = &'a dyn Fn(&Path) -> Option<String>;

/// Reads the crate whose `lib.rs` or `main.rs` is `root`. Panics if a file is missing or does not parse.
pub fn read_crate(root: &Path, load: Load) -> Tree {
    let syntax = parse(root, load);
    let mut tree = Tree {
        files: vec![File { path: root.into(), top_module: None }],
        modules: Vec::new(),
        doc: texts_of(&syntax.attrs, "doc").collect(),
    };
    let module = add_module(&mut tree, None, FileId(0));
    let folder = root.with_file_name("");
    Reader::new(&mut tree, load, module, folder, None).read_items(&syntax.items);
    tree
}

/// Fills in one module.
struct Reader<'a> {
    tree: &'a mut Tree,
    load: Load<'a>,
    module: ModuleId,
    /// Where the files of child modules are.
    folder: PathBuf,
    top_module: Option<String>,
    /// The variables of the item being read. They hide functions of the same name.
    variables: BTreeSet<String>,
}

impl<'a> Reader<'a> {
    fn new(tree: &'a mut Tree, load: Load<'a>, module: ModuleId, folder: PathBuf, top_module: Option<String>) -> Self {
        Reader { tree, load, module, folder, top_module, variables: BTreeSet::new() }
    }

    fn module(&mut self) -> &mut Module {
        &mut self.tree.modules[self.module.0]
    }

    /// The path of `name`, taken from the folder of this module's file.
    fn beside_file(&self, name: &str) -> PathBuf {
        self.tree.file(self.tree.module(self.module).file).path.with_file_name(name)
    }

    fn read_items(&mut self, items: &[Item]) {
        for item in items {
            self.variables.clear();
            self.visit_item(item);
        }
    }

    fn read_child(&mut self, item: &syn::ItemMod) {
        let name = item.ident.to_string();
        let top_module = self.top_module.clone().or(Some(name.clone()));
        let mut folder = self.folder.join(&name);
        let mut file = self.module().file;
        let syntax;
        let items = match &item.content {
            Some((_, items)) => items,
            None => {
                let mut path = folder.with_extension("rs");
                if let Some(given) = texts_of(&item.attrs, "path").next() {
                    path = self.beside_file(&given);
                    folder = path.with_file_name("");
                } else if (self.load)(&path).is_none() {
                    path = folder.join("mod.rs");
                }
                syntax = parse(&path, self.load);
                if is_for_tests(&syntax.attrs) {
                    return;
                }
                file = FileId(self.tree.files.len());
                self.tree.files.push(File { path, top_module: top_module.clone() });
                &syntax.items
            }
        };
        let child = add_module(self.tree, Some(self.module), file);
        self.define(&item.ident, Kind::Module(child), &item.vis);
        Reader::new(self.tree, self.load, child, folder, top_module).read_items(items);
    }

    fn read_use(&mut self, tree: &UseTree, mut segments: Vec<String>, is_private: bool) {
        let (leaf, rename) = match tree {
            UseTree::Path(step) => {
                segments.push(step.ident.to_string());
                return self.read_use(&step.tree, segments, is_private);
            }
            UseTree::Group(group) => {
                for branch in &group.items {
                    self.read_use(branch, segments.clone(), is_private);
                }
                return;
            }
            UseTree::Glob(glob) => {
                let path = WrittenPath { segments, line: glob.star_token.span.start().line };
                return self.module().uses.push(Use { name: None, path, is_private });
            }
            UseTree::Name(leaf) => (&leaf.ident, None),
            UseTree::Rename(leaf) => (&leaf.ident, Some(leaf.rename.to_string())),
        };
        if leaf != "self" {
            segments.push(leaf.to_string());
        }
        let name = rename.or(segments.last().cloned());
        let path = WrittenPath { segments, line: leaf.span().start().line };

        // The same line may bring a macro too.
        let mut macro_path = path.clone();
        macro_path.segments.last_mut().unwrap().push('!');
        let macro_name = name.as_ref().map(|name| format!("{name}!"));
        self.module().uses.push(Use { name, path, is_private });
        self.module().uses.push(Use { name: macro_name, path: macro_path, is_private });
    }

    fn read_item_macro(&mut self, item: &syn::ItemMacro) {
        if let Some(name) = &item.ident {
            let name = format!("{name}!");
            self.module().definitions.push(Definition { name, kind: Kind::Macro, is_private: false });
        } else if item.mac.path.is_ident("include") {
            // A path in OUT_DIR is made with `concat!`, so it is no literal.
            if let Ok(name) = item.mac.parse_body::<syn::LitStr>() {
                let syntax = parse(&self.beside_file(&name.value()), self.load);
                self.read_items(&syntax.items);
            }
        } else {
            for name in tokens::defined_names(item.mac.tokens.clone()) {
                self.module().definitions.push(Definition { name, kind: Kind::FromMacro, is_private: false });
            }
        }
    }

    fn read_impl(&mut self, item: &syn::ItemImpl) {
        let mut target = &*item.self_ty;
        while let syn::Type::Reference(reference) = target {
            target = &reference.elem;
        }
        if let syn::Type::Path(target) = target {
            self.module().implemented.push(written(&target.path));
        }
    }

    fn define(&mut self, name: &Ident, kind: Kind, visibility: &Visibility) {
        let definition = Definition { name: name.to_string(), kind, is_private: is_private(visibility) };
        self.module().definitions.push(definition);
    }

    fn mention(&mut self, path: WrittenPath) {
        let is_variable = matches!(&path.segments[..], [name] if self.variables.contains(name));
        if !is_variable {
            self.module().mentions.push(path);
        }
    }
}

impl Visit<'_> for Reader<'_> {
    fn visit_item(&mut self, item: &Item) {
        if is_for_tests(attributes_of(item)) {
            return;
        }
        match item {
            Item::Mod(item) => return self.read_child(item),
            Item::Use(item) if item.leading_colon.is_some() => return,
            Item::Use(item) => return self.read_use(&item.tree, Vec::new(), is_private(&item.vis)),
            Item::Macro(item) => self.read_item_macro(item),
            Item::Impl(item) => self.read_impl(item),
            Item::Struct(item) => self.define(&item.ident, Kind::Type, &item.vis),
            Item::Enum(item) => self.define(&item.ident, Kind::Type, &item.vis),
            Item::Union(item) => self.define(&item.ident, Kind::Type, &item.vis),
            Item::Type(item) => self.define(&item.ident, Kind::Type, &item.vis),
            Item::Trait(item) => self.define(&item.ident, Kind::Trait, &item.vis),
            Item::Fn(item) => self.define(&item.sig.ident, Kind::Value, &item.vis),
            Item::Const(item) => self.define(&item.ident, Kind::Value, &item.vis),
            Item::Static(item) => self.define(&item.ident, Kind::Value, &item.vis),
            _ => {}
        }
        visit::visit_item(self, item);
    }

    fn visit_impl_item(&mut self, item: &ImplItem) {
        if matches!(item, ImplItem::Fn(method) if is_for_tests(&method.attrs)) {
            return;
        }
        self.variables.clear();
        visit::visit_impl_item(self, item);
    }

    fn visit_local(&mut self, local: &syn::Local) {
        // The value comes first: in `let size = size()`, the call is to a function.
        if let Some(value) = &local.init {
            self.visit_local_init(value);
        }
        self.visit_pat(&local.pat);
    }

    fn visit_pat_ident(&mut self, pattern: &syn::PatIdent) {
        let name = pattern.ident.to_string();
        if name.starts_with(char::is_uppercase) {
            self.mention(written(&pattern.ident.clone().into()));
        } else {
            self.variables.insert(name);
        }
        visit::visit_pat_ident(self, pattern);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.leading_colon.is_none() {
            self.mention(written(path));
        }
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, invocation: &syn::Macro) {
        let mut name = written(&invocation.path);
        name.segments.last_mut().unwrap().push('!');
        self.mention(name);
        for path in tokens::paths(invocation.tokens.clone()) {
            self.mention(path);
        }
    }

    fn visit_attribute(&mut self, attribute: &Attribute) {
        // A lone word in an attribute is one of its options.
        if let Meta::List(list) = &attribute.meta {
            let paths = tokens::paths(list.tokens.clone()).into_iter().filter(|path| path.segments.len() > 1);
            self.module().mentions.extend(paths);
        }
    }
}

fn add_module(tree: &mut Tree, parent: Option<ModuleId>, file: FileId) -> ModuleId {
    let module = Module {
        parent,
        file,
        definitions: Vec::new(),
        uses: Vec::new(),
        mentions: Vec::new(),
        implemented: Vec::new(),
    };
    tree.modules.push(module);
    ModuleId(tree.modules.len() - 1)
}

fn parse(path: &Path, load: Load) -> syn::File {
    let text = load(path).unwrap_or_else(|| panic!("cannot read {}", path.display()));
    syn::parse_file(&text).unwrap_or_else(|error| panic!("{}:{}: {error}", path.display(), error.span().start().line))
}

fn written(path: &syn::Path) -> WrittenPath {
    let segments = path.segments.iter().map(|segment| segment.ident.to_string()).collect();
    WrittenPath { segments, line: path.segments[0].ident.span().start().line }
}

fn is_private(visibility: &Visibility) -> bool {
    matches!(visibility, Visibility::Inherited)
}

/// Whether the attributes have `cfg(test)`, or `cfg(all(test, ...))`.
fn is_for_tests(attributes: &[Attribute]) -> bool {
    attributes.iter().any(|attribute| match &attribute.meta {
        Meta::List(list) if list.path.is_ident("cfg") => {
            let condition = list.tokens.to_string().replace(' ', "");
            condition == "test" || condition.starts_with("all(test,")
        }
        _ => false,
    })
}

/// The texts of the attributes that have the form `#[name = "text"]`.
fn texts_of(attributes: &[Attribute], name: &str) -> impl Iterator<Item = String> {
    attributes.iter().filter_map(move |attribute| match &attribute.meta {
        Meta::NameValue(pair) if pair.path.is_ident(name) => match &pair.value {
            Expr::Lit(ExprLit { lit: Lit::Str(text), .. }) => Some(text.value()),
            _ => None,
        },
        _ => None,
    })
}

fn attributes_of(item: &Item) -> &[Attribute] {
    match item {
        Item::Const(item) => &item.attrs,
        Item::Enum(item) => &item.attrs,
        Item::Fn(item) => &item.attrs,
        Item::Impl(item) => &item.attrs,
        Item::Macro(item) => &item.attrs,
        Item::Mod(item) => &item.attrs,
        Item::Static(item) => &item.attrs,
        Item::Struct(item) => &item.attrs,
        Item::Trait(item) => &item.attrs,
        Item::Type(item) => &item.attrs,
        Item::Union(item) => &item.attrs,
        Item::Use(item) => &item.attrs,
        _ => &[],
    }
}
