use paceline_tests::{MockApi, Response, TestDirectory};

use super::{assert_row_error, create_directory, get_bodies, get_statuses};
use crate::http::create_http_job;

#[test]
fn null_field_fails_its_row_unsent() {
    let keys = ["method = 'DELETE'\nquery", "form", "multipart"];
    for (key, value) in
        keys.into_iter().flat_map(|key| [(key, "'{{ row.id | int }}'"), (key, "[1, '{{ row.id | int }}']")])
    {
        let api = MockApi::accept_all();
        let directory = create_directory(&api, &format!("{key} = {{ id = {value} }}"), "id,name\n,a\n7,b\n");
        directory.run_job().assert_exit_code(3);
        assert_eq!(api.get_request_count(), 1);
        assert_row_error(&directory, 1, "omit_if_blank");
    }
}

#[test]
fn omit_if_blank_drops_its_key() {
    let api = MockApi::accept_all();
    let keys = "query = { a = 'A', b = 'B' }\nheaders = { X-A = 'A', X-None = '{{ \"\" | omit_if_blank }}' }\n\
                json = { a = 'A', b = 'B', nested = { a = 'A', n = 1, list = ['A', 'B', 'A'], z = 'A' } }";
    let keys =
        keys.replace("'A'", "'{{ row.a | omit_if_blank }}'").replace("'B'", "'{{ row.b | int | omit_if_blank }}'");
    create_directory(&api, &keys, "a,b,c\n ,0,c\nx,,c\n").run_job().assert_exit_code(0);
    assert_eq!(
        get_bodies(&api),
        [r#"{"b":0,"nested":{"n":1,"list":[0]}}"#, r#"{"a":"x","nested":{"a":"x","n":1,"list":["x","x"],"z":"x"}}"#]
    );
    let sent: Vec<_> = api
        .get_requests()
        .into_iter()
        .map(|request| (request.headers.contains_key("x-a"), request.headers.contains_key("x-none"), request.path))
        .collect();
    assert_eq!(sent, [(false, false, "/?b=0".into()), (true, false, "/?a=x".into())]);
}

#[test]
fn text_body_is_escaped_for_its_content_type() {
    for (content_type, text, expected) in [
        ("application/json", r#"{"v": "{{ row.v }}", "n": {{ row.n }}}"#, r#"{"v": "\"C:\\new\" & <b>", "n": 7}"#),
        ("application/json", r#"{"v": {{ row.v | tojson }}}"#, r#"{"v": "\"C:\\new\" & <b>"}"#),
        (
            "application/json",
            r#"[{% for n in [1, 2] %}"{{ row.v[0] }}"{{ "" if loop.last else "," }}{% endfor %}]"#,
            r#"["\"","\""]"#,
        ),
        ("application/json", "{{ row | tojson }}", r#"{"v":"\"C:\\new\" & <b>","n":"7"}"#),
        ("text/xml", "<v>{{ row.v }}</v>", r"<v>&quot;C:\new&quot; &amp; &lt;b&gt;</v>"),
        (
            "application/soap+xml",
            "<v><![CDATA[{{ row.v }}]]>{{ row.v[-3:] | e }}</v>",
            r#"<v><![CDATA["C:\new" & <b>]]>&lt;b&gt;</v>"#,
        ),
        ("text/xml", "{% set v %}<v>{{ row.v[-3:] }}</v>{% endset %}<a>{{ v }}</a>", "<a><v>&lt;b&gt;</v></a>"),
        ("application/x-www-form-urlencoded", "v={{ row.v[-5:] }}", "v=%26%20%3Cb%3E"),
    ] {
        let api = MockApi::accept_all();
        let keys = format!("headers.Content-Type = '{content_type}'\ntext = '{text}'");
        create_directory(&api, &keys, "v,n\n\"\"\"C:\\new\"\" & <b>\",7\n").run_job().assert_exit_code(0);
        assert_eq!(get_bodies(&api), [expected]);
    }
    let keys = "headers.Content-Type = 'application/json'\ntext = '{\"n\": {{ row.n }}}'";
    let directory = create_directory(&MockApi::accept_all(), keys, "n\n\"1, \"\"admin\"\": true\"\n");
    directory.run_job().assert_exit_code(3);
    assert_row_error(&directory, 1, "tojson");
}

#[test]
fn captured_text_in_a_url_is_encoded_once() {
    let api = MockApi::accept_all();
    let job = create_http_job("url = 'API/{% set name %}{{ row.a }}-{{ row.b }}{% endset %}{{ name }}'");
    TestDirectory::with_job(&api, &job, "a,b\nx y,z\n").run_job().assert_exit_code(0);
    assert_eq!(api.get_requests()[0].path, "/x%20y-z");
}

#[test]
fn credentials_need_https_unless_the_entry_says_otherwise() {
    let api = MockApi::accept_all();
    let bearer = "auth = { type = 'bearer', token = \"{{ secret('TOKEN') }}\" }";
    for (entry, credentials, is_sent) in [
        ("127.0.0.1", bearer, false),
        ("*", bearer, false),
        ("http://127.0.0.1", bearer, false),
        ("127.0.0.1", "headers.X-Token = \"{{ secret('TOKEN') }}\"", false),
        ("127.0.0.1", "", true),
        (&api.url, bearer, true),
    ] {
        let job = create_http_job(&format!("url = '{{{{ row.link }}}}'\nallow_hosts = ['{entry}']\n{credentials}"));
        let directory =
            TestDirectory::with_job(&api, &job, &format!("link\n{}/a\n", api.url)).with_env("TOKEN", "t0ken-t0ken");
        let earlier_count = api.get_request_count();
        directory.run_job().assert_exit_code(if is_sent { 0 } else { 3 });
        assert_eq!(api.get_request_count() - earlier_count, usize::from(is_sent), "{entry}");
    }
}

#[test]
fn redirect_outside_allow_hosts_fails_its_row() {
    let other = MockApi::accept_all();
    let location = format!("{}/elsewhere", other.url);
    let api = MockApi::new(move |_| Response::from_status(307).with_header("location", &location));
    let job = create_http_job(&format!("url = '{{{{ row.link }}}}'\nallow_hosts = ['{}']", api.url));
    let directory = TestDirectory::with_job(&api, &job, &format!("link\n{}/a\n", api.url));
    directory.run_job().assert_exit_code(3);
    assert_eq!((get_statuses(&directory), other.get_request_count()), (vec!["failed".into()], 0));
    assert_row_error(&directory, 1, "allow_hosts");
}

#[test]
fn text_body_escapes_data_and_not_the_markup_of_the_job() {
    let (xml, form, json) = ("text/xml", "application/x-www-form-urlencoded", "application/json");
    for (content_type, text, expected) in [
        (xml, "<a>{{ '<vip/>' if row.n == '7' else '<std/>' }}{{ vars.tag }}</a>", Some("<a><vip/><x/></a>")),
        (
            xml,
            "<a>{{ row.v if row.n == '7' else vars.tag }}{{ row.blank or '<b/>' }}</a>",
            Some("<a>&quot;;&amp;<b/></a>"),
        ),
        (
            xml,
            "<a>{{ row.x | default('<b/>') }}{{ row.v | default('<b/>', true) }}</a>",
            Some("<a><b/>&quot;;&amp;</a>"),
        ),
        (xml, "<a>{{ '<b>' ~ row.v[2] | e ~ '</b>' }}{{ {'7': '<c/>'}[row.n] }}</a>", Some("<a><b>&amp;</b><c/></a>")),
        (xml, "{% set t = '<b/>' %}{% for c in [row.v[2]] %}{{ t }}{{ c }}{% endfor %}", Some("<b/>&amp;")),
        (xml, "{% set t = '' %}{% macro f(t) %}{{ t }}{% endmacro %}{{ f(row.v[2]) }}", Some("&amp;")),
        (
            form,
            "a=1{{ '&vip=1' if row.n == '7' else '' }}&n={{ '%02d' | format(row.n | float | round | int) }}",
            Some("a=1&vip=1&n=07"),
        ),
        (form, "a={{ row.v | split(';') | map('urlencode') | join('&a=') }}", Some("a=%22&a=%26")),
        (json, r#"["{{ row.v | split(';') | join('","') }}"]"#, Some(r#"["\"","&"]"#)),
        (json, r#"["{{ (row.v | tojson)[1:-1] }}", {{ row.blank | int }}]"#, Some(r#"["\";&", null]"#)),
        (json, r#"{"a":1{{ ',"b":2' if row.n == '7' else '' }}}"#, Some(r#"{"a":1,"b":2}"#)),
        (xml, "<a>{{ ('<b>' ~ row.n) | safe }}</a>", Some("<a><b>7</a>")),
        (xml, "<a>{{ '<b>' ~ row.v }}</a>", None),
        (xml, "<a>{{ vars.tag ~ row.v }}</a>", None),
        (xml, "<a>{{ row.v | replace('&', '&amp;') }}</a>", None),
        (xml, "{% set t = '<b>' ~ row.v %}<a>{{ t }}</a>", None),
    ] {
        let api = MockApi::accept_all();
        let keys = format!("headers.Content-Type = '{content_type}'\ntext = {text:?}\n[vars]\ntag = '<x/>'");
        let output = create_directory(&api, &keys, "v,n,blank\n\"\"\";&\",7,\n").run_job();
        match expected {
            Some(_) => output.assert_exit_code(0),
            None => output.assert_exit_code(2).assert_output_contains("| safe"),
        };
        assert_eq!(get_bodies(&api), Vec::from_iter(expected), "{text}");
    }
}

#[test]
fn save_into_the_state_directory_fails_unsent() {
    let api = MockApi::accept_all();
    let keys = "method = 'GET'\nroot = '.'\nsave = '{{ row.name }}'";
    let directory = create_directory(&api, keys, "id,name\n1,.paceline/x\n2,.paceline/credentials/a\n");
    directory.run_job().assert_exit_code(3);
    assert_eq!((get_statuses(&directory), api.get_request_count()), (vec!["failed".into(); 2], 0));
    assert_row_error(&directory, 2, "part of Paceline's state");
}
