//! Refresh tokens on the deployed template.

use paceline_tests::emulator::Deployment;

use crate::http_logins::{BROWSER_AUTH, create_job_directory, run_login, start_rotating_api};

#[test]
fn lanes_share_the_tokens_of_a_login() {
    let api = start_rotating_api(100);
    let directory = create_job_directory(&api, BROWSER_AUTH, 280);
    directory.write_file("job.toml", format!("lanes = 4\nconcurrency = 2\n{}", directory.read_file("job.toml")));
    let deployment = Deployment::new(directory, &[]);
    let arguments = format!("job.toml --stack {}", deployment.stack.name);
    assert_eq!(run_login(&deployment.directory, &arguments, "code=the-code").0, Some(0));
    deployment.run_cli("push job.toml").assert_exit_code(0);
    deployment.upload_file("rows.csv", "job/rows.csv");
    assert_eq!(deployment.fetch_outputs(&deployment.wait_for_runs(1)[0])["ok"], 280);
    assert_eq!(api.get_requests_to("/token").len(), 3);
}
