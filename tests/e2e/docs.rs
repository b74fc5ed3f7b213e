//! Every job that the docs and samples show is a valid job, and every link in the docs resolves.

use std::path::PathBuf;

use paceline_tests::{TestDirectory, find_files, get_workspace_root};

fn read_pages() -> Vec<(PathBuf, String)> {
    let paths = ["docs", "samples"].into_iter().flat_map(|directory| find_files(&get_workspace_root().join(directory)));
    paths
        .filter(|path| path.extension().is_some_and(|extension| extension == "md"))
        .chain([get_workspace_root().join("README.md")])
        .map(|path| (path.clone(), std::fs::read_to_string(path).unwrap()))
        .collect()
}

/// A directory in which `job` has its secrets set to values of a valid form.
fn create_job_directory(job: &str) -> TestDirectory {
    let names = job.split("secret('").skip(1).map(|rest| rest.split('\'').next().unwrap());
    let directory = names.fold(TestDirectory::new(), |directory, name| {
        let scheme = [("DATABASE", "postgres"), ("POSTGRES", "postgres"), ("SMTP", "smtps")]
            .into_iter()
            .find(|(word, _)| name.contains(word));
        directory.with_env(name, &format!("{}://127.0.0.1:9/example", scheme.map_or("https", |(_, scheme)| scheme)))
    });
    directory.write_file("job.toml", job);
    directory
}

#[test]
fn every_job_in_the_docs_is_valid_and_matches_the_schema() {
    let schema =
        jsonschema::validator_for(&TestDirectory::new().run_cli("schema").assert_exit_code(0).parse_json()).unwrap();
    assert!(!schema.is_valid(&serde_json::json!({ "steps": [{ "type": "http", "url": "", "rates": "5/s" }] })));
    let mut job_count = 0;
    // That page's job needs its own binary, which another test runs.
    for (page, text) in read_pages().into_iter().filter(|(page, _)| !page.ends_with("rust.md")) {
        let blocks = text.split("```toml\n").skip(1).map(|rest| rest.split("```").next().unwrap());
        // A block with no table shows a few keys, not a job.
        for block in blocks.filter(|block| block.lines().any(|line| line.starts_with('['))) {
            let job = if block.contains("[[steps]]") {
                block.to_owned()
            } else {
                format!("{block}\n[[steps]]\ntype = \"filter\"\nkeep = \"true\"")
            };
            let output = create_job_directory(&job).run_cli("check job.toml --job-only");
            assert_eq!(output.code, Some(0), "{}:\n{block}\n{}", page.display(), output.stderr);
            let errors: Vec<String> =
                schema.iter_errors(&toml::from_str(&job).unwrap()).map(|error| error.to_string()).collect();
            assert!(errors.is_empty(), "{}: {errors:?}", page.display());
            job_count += 1;
        }
    }
    assert!(job_count > 10, "{job_count}");
}

#[test]
fn every_link_in_the_docs_resolves() {
    for (page, text) in read_pages() {
        let targets = text.split("](").skip(1).map(|rest| rest.split([')', '#']).next().unwrap());
        for target in targets.filter(|target| !target.starts_with("https://")) {
            assert!(page.with_file_name(target).exists(), "{} links to {target}", page.display());
        }
    }
}
