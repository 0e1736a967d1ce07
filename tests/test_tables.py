import pytest
from helpers import make_image, write_csv

from tfrecords_tools.common import tables
from tfrecords_tools.common.errors import InputError
from tfrecords_tools.sources.reading import read_source

CLEAN = {"id": ["a1", "b2"], "label": ["Zürich", "1.50"]}


def read(tmp_path, content):
    (tmp_path / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return tables.read_table(tmp_path / "t.csv", ("id", "image", "label"))


@pytest.mark.parametrize(
    "content",
    [
        "id,label\na1,Zürich\nb2,1.50",
        "id;label\na1;Zürich\nb2;1.50\n",
        "id\tlabel\na1\tZürich\nb2\t1.50\n",
        "\ufeffid,label\r\na1,Zürich\r\nb2,1.50\r\n",
        "id,label\ra1,Zürich\rb2,1.50\r",
        ' ID , Label \n a1 , "Zürich"\nb2 ,1.50 \n',
        "\nid,label\n\na1,Zürich\n,\n  \nb2,1.50\n\n",
        "Whales, spring survey\n\nid;label\na1;Zürich\nb2;1.50\n",
        "Image,\nid,label\na1,Zürich\nb2,1.50\n",
        "sep=;\nid;label\na1;Zürich\nb2;1.50\n",
        ",id,label\n0,a1,Zürich\n1,b2,1.50\n",
        "Unnamed: 0,id,label,,\n0,a1,Zürich,,\n1,b2,1.50,,\n",
        "id label\na1  Zürich\nb2 1.50 \n",
        "id,label\na1,Zürich,\nid,label\nb2,1.50,\n",
    ],
)
def test_a_table_as_people_save_it_reads_like_the_clean_one(tmp_path, content):
    assert read(tmp_path, content).columns == CLEAN


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("id,label\n", "no rows"),
        ("a1,cat\nb2,dog\n", "no header"),
        ("id,label\na1,cat\nb2,1,50\n", "row 3: 3 cells under 2"),
        ('id,label\na1,"cat\nb2,dog\n', "row 2: a quote"),
        ("id,label,LABEL\na,b,c\n", "same name"),
        ("id,label\na,Zürich\n".encode("cp1252"), "UTF-8"),
        ("id,label\na,b\n".encode("utf-16-le"), "UTF-8"),
    ],
)
def test_an_ambiguous_table_names_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


def test_a_table_past_the_limit_is_refused_unread(tmp_path):
    with open(tmp_path / "huge.csv", "wb") as file:
        file.truncate(tables.MAX_TABLE_BYTES + 1)
    with pytest.raises(InputError, match="2 GiB limit"):
        tables.read_table(tmp_path / "huge.csv", ("id",))


def read_items(tmp_path, files, header, rows, **options):
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        make_image(0, 0).save(tmp_path / name, "JPEG")
    actual = read_source(write_csv(tmp_path / "train.csv", header, rows), **options)
    return [(item.id, item.label, item.path.removeprefix(f"{tmp_path}/")) for item in actual.items]


@pytest.mark.parametrize(
    ("header", "row", "expected"),
    [
        (["id", "url", "landmark_id"], ["0a1b", "http://x", "7"], ("0a1b", "7", "train/0/a/1/0a1b.jpg")),
        (["landmark_id", "images"], ["7", "0a1b"], ("0a1b", "7", "train/0/a/1/0a1b.jpg")),
        (["image", "species", "individual_id"], ["w.jpg", "orca", "cadd"], ("w.jpg", "cadd", "train_images/w.jpg")),
        (["image", "predictions"], ["w.jpg", "a b"], ("w.jpg", "", "images/w.jpg")),
        (["image", "label"], ["IMG_1", "x"], ("IMG_1", "x", "images/IMG_1.JPG")),
        (["image", "label"], ["IMG_1.jpg", "x"], ("IMG_1.jpg", "x", "images/IMG_1.JPG")),
        (["image", "label"], ["1.50", "x"], ("1.50", "x", "images/1.50.jpg")),
        (["path", "class"], ["images/a/b.jpg", "x"], ("images/a/b.jpg", "x", "images/a/b.jpg")),
        (["path", "class"], ["a\\b.jpg", "x"], ("a\\b.jpg", "x", "a/b.jpg")),
        (["id", "filename", "label"], ["1", "my photo.jpg", "x"], ("1", "x", "my photo.jpg")),
        (["Image", "Id"], ["a.jpg", "w_1"], ("a.jpg", "w_1", "train/a.jpg")),
        (["image_id", "identity", "path"], ["1", "x", "D:\\Trip\\ZOÉ\\A (2)"], ("1", "x", "Zoe\u0301/a (2).jpg")),
        (["image", "label"], ["a.jpg", "Unknown"], ("a.jpg", "", "images/deep/down/a.jpg")),
    ],
)
def test_layouts_are_recognised(tmp_path, header, row, expected):
    assert read_items(tmp_path, [expected[2]], header, [row]) == [expected]


def test_other_layouts_take_column_names(tmp_path):
    actual = read_items(
        tmp_path, ["a.jpg"], ["Image Name", "Who"], [["a", "x"]], id_column="Image Name", label_column="who"
    )
    assert actual == [("a", "x", "a.jpg")]


@pytest.mark.parametrize(
    ("header", "rows", "message"),
    [
        (["id", "label"], [["a", "x"], ["b", "y"], ["a", "z"]], "row 4: 'a' is also in row 2"),
        (["id", "label"], [["x/a", "x"], ["y/a", "y"]], "could both be"),
        (["id", "label", "target"], [["a", "x", "y"]], "--label-column"),
        (["id", "label"], [["twin", "x"]], "twin.jpg or twin.png"),
        (["id", "label"], [["elsewhere", "x"]], "--images"),
    ],
)
def test_faulty_rows_are_named(tmp_path, header, rows, message):
    with pytest.raises(InputError, match=message):
        read_items(tmp_path, ["a.jpg", "b.jpg", "twin.jpg", "twin.png"], header, rows)


def test_directory_labels(tmp_path):
    for name in [
        "Granny Smith/1.JPG",
        "pear/1.jpg",
        "pear/._1.jpg",
        "pear/.DS_Store",
        "pear/Thumbs.db",
        "__MACOSX/x.jpg",
    ]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert [(i.id, i.label) for i in read_source(tmp_path).items] == [
        ("Granny Smith/1.JPG", "Granny Smith"),
        ("pear/1.jpg", "pear"),
    ]
    assert [(i.id, i.label) for i in read_source(tmp_path / "pear").items] == [("1.jpg", "")]


def test_gldv2_directories_are_not_classes(tmp_path):
    (tmp_path / "0/a/1").mkdir(parents=True)
    (tmp_path / "0/a/1/0a1b.jpg").touch()
    assert [(item.id, item.label) for item in read_source(tmp_path).items] == [("0a1b", "")]
