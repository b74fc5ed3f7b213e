//! The modules of each crate form no dependency cycle, with re-exports resolved.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use paceline_tests::{find_files, get_workspace_root};
use syn::visit::Visit;

type ModulePath = Vec<String>;

#[derive(Default)]
struct Module {
    /// Each imported name, with the path as it is written.
    imports: BTreeMap<String, Vec<String>>,
    /// The paths that the module's own code uses. A re-export is not a use.
    used_paths: Vec<Vec<String>>,
}

impl Module {
    fn add_use_tree(&mut self, mut path: Vec<String>, tree: &syn::UseTree, is_reexport: bool) {
        let (name, alias) = match tree {
            syn::UseTree::Path(branch) => {
                path.push(branch.ident.to_string());
                return self.add_use_tree(path, &branch.tree, is_reexport);
            }
            syn::UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.add_use_tree(path.clone(), tree, is_reexport));
            }
            syn::UseTree::Glob(_) => return self.used_paths.push(path),
            syn::UseTree::Name(leaf) => (leaf.ident.to_string(), None),
            syn::UseTree::Rename(leaf) => (leaf.ident.to_string(), Some(leaf.rename.to_string())),
        };
        path.extend((name != "self").then_some(name));
        self.used_paths.extend((!is_reexport).then(|| path.clone()));
        self.imports.insert(alias.unwrap_or_else(|| path.last().unwrap().clone()), path);
    }
}

impl Visit<'_> for Module {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add_use_tree(Vec::new(), &item.tree, !matches!(item.vis, syn::Visibility::Inherited));
    }

    /// Inline modules hold only tests.
    fn visit_item_mod(&mut self, _item: &syn::ItemMod) {}

    fn visit_visibility(&mut self, _visibility: &syn::Visibility) {}

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            self.used_paths.push(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        }
        syn::visit::visit_path(self, path);
    }
}

fn parse_crate(source_directory: &Path) -> BTreeMap<ModulePath, Module> {
    let parse_module = |file: std::path::PathBuf| {
        let relative_path = file.strip_prefix(source_directory).unwrap().with_extension("");
        let names = relative_path.iter().map(|name| name.to_str().unwrap().to_owned());
        let mut module = Module::default();
        module.visit_file(&syn::parse_file(&std::fs::read_to_string(file).unwrap()).unwrap());
        (names.filter(|name| name != "mod" && name != "lib").collect(), module)
    };
    find_files(source_directory)
        .into_iter()
        .filter(|file| file.extension().is_some_and(|extension| extension == "rs"))
        .map(parse_module)
        .collect()
}

/// The module that defines what `path` names in the module `origin`. `None` if it is in another crate.
fn resolve_path(modules: &BTreeMap<ModulePath, Module>, origin: &[String], path: &[String]) -> Option<ModulePath> {
    let mut current = origin.to_vec();
    for (index, segment) in path.iter().enumerate() {
        let child = [&current[..], std::slice::from_ref(segment)].concat();
        match segment.as_str() {
            "crate" => current.clear(),
            "super" => drop(current.pop()),
            "self" => {}
            _ if modules.contains_key(&child) => current = child,
            _ => {
                return match modules[&current].imports.get(segment).filter(|import| import[0] != *segment) {
                    Some(import) => resolve_path(modules, &current, &[import, &path[index + 1..]].concat()),
                    None => (index > 0).then_some(current),
                };
            }
        }
    }
    Some(current)
}

/// The dependencies that are part of a cycle, between files and between directories.
fn find_cyclic_dependencies(source_directory: &Path) -> Vec<(String, String)> {
    let (modules, mut edges) = (parse_crate(source_directory), BTreeSet::new());
    for (origin, module) in &modules {
        for target in module.used_paths.iter().filter_map(|path| resolve_path(&modules, origin, path)) {
            let name_file = |path: &ModulePath| format!("{}.rs", path.join("/"));
            edges.extend((*origin != target).then(|| (name_file(origin), name_file(&target))));
            if let Some(depth) = origin.iter().zip(&target).position(|(left, right)| left != right) {
                edges.insert((origin[..=depth].join("/"), target[..=depth].join("/")));
            }
        }
    }
    loop {
        let (origins, targets): (BTreeSet<_>, BTreeSet<_>) = edges.iter().cloned().unzip();
        if edges.extract_if(.., |(origin, target)| !targets.contains(origin) || !origins.contains(target)).count() == 0
        {
            return edges.into_iter().collect();
        }
    }
}

#[test]
fn no_crate_has_a_module_cycle() {
    let libraries = std::fs::read_dir(get_workspace_root().join("shared")).unwrap().map(|entry| entry.unwrap().path());
    let crates = libraries.chain(["cli", "functions"].map(|name| get_workspace_root().join(name)));
    let cycles = crates.map(|path| (find_cyclic_dependencies(&path.join("src")), path));
    assert_eq!(cycles.filter(|(edges, _)| !edges.is_empty()).collect::<Vec<_>>(), []);
}

#[test]
fn cycle_through_a_reexport_is_detected() {
    let directory = paceline_tests::TestDirectory::new();
    directory.write_file("lib.rs", "mod a; mod b; pub use a::A; pub use b::inner::B;");
    directory.write_file("a.rs", "pub struct A(crate::B);");
    directory.write_file("b/mod.rs", "pub mod inner;");
    directory.write_file("b/inner.rs", "pub struct B;");
    assert_eq!(find_cyclic_dependencies(&directory.get_path("")), []);
    directory.write_file("b/inner.rs", "use crate::A; pub struct B(Box<A>);");
    assert!(find_cyclic_dependencies(&directory.get_path("")).contains(&("b".into(), "a".into())));
}
